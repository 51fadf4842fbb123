"""Reads the keys under an architecture's name, and refuses those that nobody has read."""

from array import array
from collections.abc import Iterable
from typing import Any, TypeVar

from tercet.model.gguf.file import GgufFile
from tercet.runtime.errors import StartupError

Config = dict[str, Any]
FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"
KV_HEADS, INNER = "attention.head_count_kv", "feed_forward_length"
_Number = TypeVar("_Number", int, float)
_Value = TypeVar("_Value")
_NEUTRAL: dict[str, Any] = {
    **dict.fromkeys(("expert_count", "expert_used_count", "expert_group_count", "expert_group_used_count"), 0),
    **dict.fromkeys(("pooling_type", "final_logit_softcapping", "attn_logit_softcapping", "attention.scale"), 0),
    **dict.fromkeys(("attention.max_alibi_bias", "attention.clamp_kqv", "expert_shared_feed_forward_length"), 0),
    "attention.sliding_window": 0,
    "rope.scaling.yarn_log_multiplier": 0,
    "rope.scaling.yarn_ext_factor": 1,
    "attention.causal": True,
}
"""Keys that an architecture may be unable to apply, each with the value that changes nothing."""
_WITHOUT_EFFECT = (
    *("vision.", "mm.", "deepstack_mapping", "rope.dimension_sections"),  # for images
    *("rope.scaling.finetuned", "attention.layer_norm_epsilon"),
)
_ROTATED_WEIGHTS = "prism.hadamard."
_MAX_HEAD_SIZE = 1 << 16


class Keys:
    def __init__(self, file: GgufFile, architecture: str) -> None:
        self.file, self.architecture, self.prefix = file, architecture, f"{architecture}."
        if not file.tensors:
            raise file.error("has no tensors; if it is a vocabulary, give it as --tokenizer")
        self.num_blocks = self.positive("block_count", int)
        if self.num_blocks > len(file.tensors):
            raise self.unsupported("block_count", f"it has only {len(file.tensors)} tensors")
        self.layers = range(self.num_blocks - (self.optional("nextn_predict_layers", int) or 0))
        """The blocks after these were trained to predict further tokens, and are not read."""
        if not self.layers:
            raise self.unsupported("nextn_predict_layers", "give the language model's own file")

    def __contains__(self, key: str) -> bool:
        return self.prefix + key in self.file.metadata

    def unsupported(self, key: str, advice: str = "serve the model's safetensors checkpoint") -> StartupError:
        return self.file.unsupported(self.prefix + key, advice)

    def get(self, key: str, kind: type[_Value], default: _Value | None = None) -> _Value:
        return self.file.get(self.prefix + key, kind, default)

    def positive(self, key: str, kind: type[_Number], default: _Number | None = None) -> _Number:
        if (value := self.get(key, kind, default)) <= 0:
            raise self.file.error(f"needs a positive {self.prefix}{key}; convert the model again")
        return value

    def optional(self, key: str, kind: type[_Number]) -> _Number | None:
        """Zero counts as absent."""
        return self.positive(key, kind) if self.get(key, kind, kind()) else None

    def expect(self, key: str, expected: int) -> None:
        if self.get(key, int, expected) != expected:
            raise self.unsupported(key, f"this model can only have {expected}")

    def ignore(self, *prefixes: str) -> None:
        """Keys that the converter writes for parts which this model lacks."""
        for prefix in prefixes:
            for key in self.file.unread_keys(self.prefix + prefix):
                self.file.get(key, type(self.file.metadata[key]))

    def for_each_layer(self, key: str, default: Iterable[int] | None = None) -> list[int]:
        """From a list, or from one number for them all."""
        if default is not None and key not in self:
            return list(default)
        if not isinstance(self.file.metadata.get(self.prefix + key), array):
            return [self.optional(key, int) or self.get(key, int)] * len(self.layers)
        values = self.get(key, array).tolist()
        if not len(self.layers) <= len(values) <= self.num_blocks or any(type(n) is not int or n < 0 for n in values):
            raise self.unsupported(key, "it must have a whole number for each layer")
        return values[: len(self.layers)]

    def common(self, key: str, values: Iterable[int]) -> int:
        """The one value of the layers that have any, or else 0."""
        if len(distinct := set(values) - {0}) > 1:
            raise self.unsupported(key, "layers of one type must have one size")
        return max(distinct, default=0)

    def window(self) -> int | None:
        return self.optional("attention.sliding_window", int)

    def window_types(self, period: int) -> list[str]:
        """Unless the file says otherwise, the last layer of each `period` has no window."""
        if isinstance(self.file.metadata.get(self.prefix + (key := "attention.sliding_window_pattern")), array):
            slides = self.for_each_layer(key)
        else:
            period = self.positive(key, int, period)
            slides = [(index + 1) % period for index in self.layers]
        return [SLIDING if self.window() and slide else FULL for slide in slides]

    def has_tensor(self, *names: str) -> bool:
        """Whether any layer has any of them."""
        return any(f"blk.{index}.{name}" in self.file.tensors for index in self.layers for name in names)

    def has_query_bias(self) -> bool:
        return self.has_tensor("attn_q.bias", "attn_qkv.bias")

    def sizes(self, *, kv_heads: int | None = None, inner: int | None = None, head_size: int | None = None) -> Config:
        """What every architecture has. One that keeps a size in its own way gives it."""
        size, heads = self.positive("embedding_length", int), self.positive("attention.head_count", int)
        kv_heads = self.positive(KV_HEADS, int, heads) if kv_heads is None else kv_heads or heads
        if heads % kv_heads:
            raise self.unsupported(KV_HEADS, f"it must divide the {heads} heads")
        if head_size is None:
            head_size = self.positive("attention.key_length", int, size // heads)
            self.expect("attention.value_length", head_size)
        if head_size > _MAX_HEAD_SIZE:
            raise self.file.error(f"claims heads of size {head_size}, so it is damaged; download it again")
        stated, eps = self.get("vocab_size", int, 0), "attention.layer_norm_rms_epsilon"
        if eps not in self and self.architecture.startswith("nemotron_h"):
            eps = "attention.layer_norm_epsilon"
        return {
            "vocab_size": len(self.file.get("tokenizer.ggml.tokens", list, [])) or stated,
            "hidden_size": size,
            "intermediate_size": self.positive(INNER, int) if inner is None else inner,
            "num_hidden_layers": len(self.layers),
            "num_attention_heads": heads,
            "num_key_value_heads": kv_heads,
            "head_dim": head_size,
            "max_position_embeddings": self.positive("context_length", int),
            "rms_norm_eps": self.positive(eps, float),
            "tie_word_embeddings": "output.weight" not in self.file.tensors,
        }

    def refuse_unread(self) -> None:
        for key in [*self.file.unread_keys(self.prefix), *self.file.unread_keys(_ROTATED_WEIGHTS)]:
            name = key.removeprefix(self.prefix)
            if not name.startswith(_WITHOUT_EFFECT) and self.file.metadata[key] != _NEUTRAL.get(name):
                raise self.file.unsupported(key)
