"""What all decoders have: an embedding, a stack of layers, a norm and a head. A family builds the layers."""

from abc import abstractmethod
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

from torch import Tensor, nn

from tercet.model.config import ModelConfig
from tercet.runtime.errors import StartupError
from tercet_worker.kernels.base import Batch, Cache
from tercet_worker.kernels.operations.elementwise import ElementwiseOperations
from tercet_worker.layers.attention import Heads
from tercet_worker.layers.decoder_layer import DecoderLayer
from tercet_worker.layers.linear import ParallelLMHead
from tercet_worker.layers.norm import NoNorm, RMSNorm
from tercet_worker.layers.rotary import FULL, SCALINGS, SLIDING, RotaryTables, read_rope, rotated_share
from tercet_worker.layers.weights import Checkpoint, WeightLoader, WeightSource
from tercet_worker.models.base import CausalModel
from tercet_worker.models.tensor_names import LM_HEAD, PredictionNames, is_draft_tensor

_UNSUPPORTED = ("attn_logit_softcapping", "final_logit_softcapping", "use_bidirectional_attention", "per_layer_config")
_WHOLE_NUMBERS = (
    *("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads"),
    *("head_dim", "global_head_dim", "rotary_dim", "max_position_embeddings", "sliding_window", "max_window_layers"),
    *("moe_intermediate_size", "decoder_sparse_step", "first_k_dense_replace", "n_shared_experts"),
    *("num_kv_shared_layers", "hidden_size_per_layer_input", "no_rope_layer_interval", "num_nextn_predict_layers"),
)
_NUMBERS = (
    *("rms_norm_eps", "rope_theta", "query_pre_attn_scalar", "partial_rotary_factor", "final_logit_softcapping"),
    *("embedding_multiplier", "attention_multiplier", "residual_multiplier", "logits_scaling"),
    *("swiglu_alpha", "swiglu_limit", "routed_scaling_factor"),
)
_SWITCHES = (
    *("tie_word_embeddings", "attention_bias", "mlp_bias", "use_sliding_window", "norm_topk_prob", "use_qk_norm"),
    *("attention_k_eq_v", "enable_moe_block", "use_double_wide_mlp"),
)
_VALUE_TYPES: list[tuple[set[type], str, tuple[str, ...]]] = [
    ({int}, "a whole number", _WHOLE_NUMBERS),
    ({int, float}, "a number", _NUMBERS),
    ({bool}, "true or false", _SWITCHES),
    ({list}, "a JSON list", ("layer_types", "no_rope_layers")),
    ({dict}, "a JSON object", ("rope_parameters", "rope_scaling", "per_layer_config")),
]


class Decoder(CausalModel):
    defaults: ClassVar[dict[str, Any]] = {}
    """What transformers assumes for a key that config.json lacks."""
    default_rope: ClassVar[dict[str, Any]] = {}
    """The `rope_parameters` that it assumes if there are none in either spelling."""
    requires: ClassVar[dict[str, Any]] = {"hidden_act": "silu"}
    """A checkpoint that gives one of these keys another value is left to the fallback."""
    features: ClassVar[tuple[str, ...]] = ()
    """Those of `_UNSUPPORTED` that the family has."""
    layer_types: ClassVar[tuple[str, ...]] = (FULL, SLIDING)
    """What config.json's list of that name may hold."""
    partial_rotary: ClassVar[bool] = False
    """The family can turn only a part of each head."""
    mrope_sections: ClassVar[tuple[int, ...]] = ()
    """If it has M-RoPE: the `mrope_section` that transformers assumes."""
    body: ClassVar[str] = "model"
    """The module that holds all the tensors but the head's."""
    embedding_name: ClassVar[str] = "embed_tokens"
    final_norm_name: ClassVar[str] = "norm"
    embedding_multiplier: float = 1.0
    """Makes the residual stream of the embeddings. A family sets it before `Decoder.__init__` runs."""
    stream_scale: float = 1.0
    """Makes transformers' residual stream of this one, where a family keeps it at another scale."""

    @classmethod
    def with_defaults(cls, hf_config: Mapping[str, Any]) -> dict[str, Any]:
        """A family that has other names for the common settings translates them here."""
        for types, wanted, keys in _VALUE_TYPES:
            for key in keys:
                if (value := hf_config.get(key)) is not None and type(value) not in types:
                    raise StartupError(f"{key} is {value!r} in the model's configuration; make it {wanted}.")
        unstated = cls.default_rope and not (hf_config.get("rope_parameters") or hf_config.get("rope_scaling"))
        return {**cls.defaults, **hf_config, **({"rope_parameters": cls.default_rope} if unstated else {})}

    @classmethod
    def tensor_name(cls, name: str) -> str | None:
        """What the family calls a checkpoint's tensor, once any wrapper's prefix is off. None discards it."""
        return name

    @classmethod
    def prediction_names(cls, config: Mapping[str, Any]) -> PredictionNames | None:
        """Where the family's checkpoints keep a multi-token prediction layer. `config` has the defaults."""
        return None

    @classmethod
    def supports(cls, hf_config: Mapping[str, Any]) -> bool:
        config = cls.with_defaults(hf_config)
        ropes = [read_rope(config, layer_type) for layer_type in (FULL, SLIDING)]
        return (
            all(config.get(key, value) == value for key, value in cls.requires.items())
            and config.get("is_causal") is not False
            and not any(config.get(feature) for feature in _UNSUPPORTED if feature not in cls.features)
            and set(config.get("layer_types") or ()) <= set(cls.layer_types)
            and all(rope["rope_type"] in SCALINGS for rope in ropes)
            and (cls.partial_rotary or all(rotated_share(rope) == 1 for rope in ropes))
        )

    def __init__(self, model: ModelConfig, loader: WeightLoader) -> None:
        super().__init__()
        self.config = config = self.with_defaults(model.hf_config)
        self.kernels, self.max_model_len = loader.kernels, model.max_model_len
        num_heads, self.vocab_size = config["num_attention_heads"], model.vocab_size
        self.hidden_size, self.eps = config["hidden_size"], config.get("rms_norm_eps", 1e-6)
        head_size = config.get("head_dim") or self.hidden_size // num_heads
        self.heads = Heads(num_heads, config.get("num_key_value_heads") or num_heads, head_size)
        self.rotary = RotaryTables(config, head_size, model.max_model_len, loader.kernels.device)
        self.short_rotary = self.rotary.short_rows

        if isinstance(loader.weights, Checkpoint):
            loader.weights.rename(lambda name: None if is_draft_tensor(name, config) else self.tensor_name(name))
        self.stage, body = loader.group.stage, loader.under(self.body)
        indices = self.stage.layers(config["num_hidden_layers"], self.can_start_stage)
        if self.stage.is_first:
            self._load_vocabulary(loader, with_head=not model.pooling)
        layers = [self.build_layer(body.under(f"layers.{index}"), index) for index in indices]
        self.layers = nn.ModuleList(layers)
        self.final_norm = self.build_norm(body.under(self.final_norm_name)) if self.stage.is_last else NoNorm(loader)
        mixers = {index: layer.mixer for index, layer in zip(indices, layers, strict=True) if layer.mixer}
        specs = {index: spec for index, mixer in mixers.items() if (spec := mixer.cache_spec)}
        places = {index: place for place, index in enumerate(specs)}
        self.cache_specs, self._cache_places = list(specs.values()), [places.get(self.cache_source(i)) for i in indices]
        loader.weights.discard("rotary_emb.inv_freq")

        if self.embedding_multiplier != 1:
            self.elementwise = self.kernels.operations(ElementwiseOperations)
        self.graphable = all(kind.graphable for kind in self.kernels.operations_in_use.values())
        self.recordable = self.graphable and loader.group.size == 1

    @abstractmethod
    def build_layer(self, loader: WeightLoader, index: int) -> DecoderLayer:
        """`loader` holds that layer's tensors. `config`, `hidden_size`, `heads`, `eps` and `rotary` are set by now."""

    def build_norm(self, loader: WeightLoader) -> RMSNorm:
        """A norm of the residual stream."""
        return RMSNorm(loader, self.hidden_size, self.eps)

    def can_start_stage(self, index: int) -> bool:
        """Whether this layer and those after it need nothing from earlier ones but the residual stream."""
        return True

    def cache_source(self, index: int) -> int:
        """The layer whose cache this one uses."""
        return index

    def layer_type(self, index: int, slides: bool) -> str:
        """As config.json lists it. Older files have no list, and `slides` is the family's rule for them."""
        listed: list[str] = self.config.get("layer_types") or []
        if index < len(listed):
            return listed[index]
        return SLIDING if slides and self.config.get("sliding_window") else FULL

    def window(self, layer_type: str) -> int:
        return (self.config.get("sliding_window") or 0) if layer_type == SLIDING else 0

    def _load_vocabulary(self, loader: WeightLoader, with_head: bool) -> None:
        name, shape = f"{self.body}.{self.embedding_name}.weight", (self.vocab_size, self.hidden_size)
        self.tied = bool(self.config.get("tie_word_embeddings")) and _tie(loader.weights, name)
        table = (loader.for_head() if self.tied else loader).take_weight(name, *shape)
        self.embedding = self.kernels.matrix(table)  # every rank holds all of it
        if with_head and self.tied:
            self.lm_head = ParallelLMHead(loader, table, tied_to=self.embedding)
            loader.weights.discard(LM_HEAD)
        elif with_head:
            del table
            self.lm_head = ParallelLMHead(loader, loader.for_head().take_weight(LM_HEAD, *shape))

    def reserve_rows(self, max_rows: int) -> None:
        if self.media and self.media.mrope:
            self.rotary.reserve_rows(max_rows)

    def prepare(self, batch: Batch) -> Batch:
        if batch.rotary_positions is None:
            return batch
        return batch._replace(rotary_rows=self.rotary.compose(batch.rotary_positions, self.mrope_sections))

    def embed(self, batch: Batch) -> Tensor:
        if not self.stage.is_first:
            return self.kernels.input_embeds(batch, self.hidden_size)
        x = self.kernels.embed(self.embedding, batch)
        return x if self.embedding_multiplier == 1 else self.elementwise.add(x, scale=self.embedding_multiplier)

    def layer_caches(self, cache: list[Cache]) -> list[Cache | None]:
        return [None if place is None else cache[place] for place in self._cache_places]

    def streams(self, batch: Batch, cache: list[Cache]) -> Iterator[tuple[Tensor, Tensor | None]]:
        """Runs the layers, and gives the residual stream before each and after the last, as `x + residual`."""
        x, residual = self.embed(batch), None
        for layer, layer_cache in zip(self.layers, self.layer_caches(cache), strict=True):
            yield x, residual
            x, residual = layer.forward(x, residual, layer_cache, batch)
        yield x, residual

    def forward(self, batch: Batch, cache: list[Cache]) -> Tensor:
        [last] = deque(self.streams(batch, cache), maxlen=1)
        return self.final_norm.forward(*last)[0]

    def logits(self, hidden: Tensor) -> Tensor:
        return self.finish_logits(self.lm_head.forward(hidden))

    def finish_logits(self, logits: Tensor) -> Tensor:
        """What the family does to the head's float32 products, in place. It is never recorded."""
        return logits


def _tie(weights: WeightSource, embeddings: str) -> bool:
    """As in transformers: a checkpoint may hold either of two tied tensors, and two that differ are not tied."""
    if not isinstance(weights, Checkpoint) or LM_HEAD not in weights.names:
        return True
    if embeddings in weights.names:
        return weights.are_equal(embeddings, LM_HEAD)
    weights.rename(lambda name: embeddings if name == LM_HEAD else name)
    return True
