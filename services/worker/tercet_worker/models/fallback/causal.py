"""Decoders with no native model: transformers' own modules, with attention on our paged cache.

A step's rows are packed as one sequence. That is right only if rows meet in attention alone and take their positions
from `position_ids`, which a probe checks at start-up. Weights are held in `kernels.activation_dtype`.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import AttentionInterface

from tercet.model.config import ModelConfig
from tercet.runtime.errors import StartupError
from tercet_worker.kernels.base import AttentionParams, Batch, Cache, LayerCache
from tercet_worker.kv_cache.spec import FullAttentionSpec, SlidingWindowSpec
from tercet_worker.layers.cache_scales import DROP_FLAG, load_cache_scales
from tercet_worker.layers.rotary import SLIDING
from tercet_worker.layers.weights import Checkpoint, WeightLoader
from tercet_worker.models.base import CausalModel
from tercet_worker.models.fallback import masks, modules
from tercet_worker.models.fallback.modules import as_startup_error, unsupported_model
from tercet_worker.models.tensor_names import canonical_name

_ATTENTION = "tercet"  # no mask function has this name, so transformers builds no mask
_PROBE_ROWS = 8


class _AttentionCall(NamedTuple):
    """One layer's request for attention."""

    module: Any
    queries: Tensor  # [rows, heads, head_size]
    keys: Tensor  # [rows, kv_heads, head_size]
    values: Tensor
    settings: Mapping[str, Any]


_Attend = Callable[[_AttentionCall], Tensor]


def _attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    tercet_attend: _Attend | None = None,
    **settings: Any,
) -> tuple[Tensor, None]:
    """From `[1, heads, rows, head_size]` to `[1, rows, heads, head_size]`."""
    if tercet_attend is None:
        raise unsupported_model(module.config, "its layers do not pass keyword arguments on to attention")
    queries, keys, values = (part[0].transpose(0, 1) for part in (query, key, value))
    out = tercet_attend(_AttentionCall(module, queries, keys, values, settings | {"attention_mask": attention_mask}))
    return out.reshape(1, *queries.shape), None


AttentionInterface.register(_ATTENTION, _attention)


def _stated_window(call: _AttentionCall, config: Any) -> int:
    """For a model whose masks cannot be read."""
    if "sliding_window" in call.settings:
        return call.settings["sliding_window"] or 0
    # Some families state the window only in the mask.
    if layer_types := getattr(config, "layer_types", None):
        slides = SLIDING in layer_types and layer_types[call.module.layer_idx] == SLIDING
    else:
        slides = hasattr(type(config), "sliding_window")  # a stray key in config.json does not count
    return (config.sliding_window or 0) if slides else 0


def _params(call: _AttentionCall, window: int) -> AttentionParams:
    scale, sinks = call.settings.get("scaling") or call.keys.shape[2] ** -0.5, call.settings.get("s_aux")
    return AttentionParams(scale, window, None if sinks is None else sinks.float())


def _why_unsupported(call: _AttentionCall) -> str | None:
    """Why our attention cannot do what this call asks."""
    causal = call.settings.get("is_causal")
    if not (getattr(call.module, "is_causal", True) if causal is None else causal):
        return "its attention is not causal"
    if call.settings.get("softcap"):
        return "it soft-caps attention scores"
    if call.keys.shape != call.values.shape:
        return "its keys and values have different head sizes"
    for name, value in call.settings.items():
        if isinstance(value, Tensor) and name not in ("s_aux", "position_ids", "cache_position"):
            return f"it biases or masks attention scores itself (with {name})"
    return None


def _differ(a: Tensor, b: Tensor) -> bool:
    tolerance = 1e-3 if a.dtype == torch.float32 else 0.05
    return bool((a.float() - b.float()).norm() > tolerance * b.float().norm())


class TransformersForCausalLM(CausalModel):
    recordable = graphable = False
    _params: list[AttentionParams]

    def __init__(self, model: ModelConfig, loader: WeightLoader) -> None:
        super().__init__()
        self.kernels, max_len = loader.kernels, model.max_model_len
        with as_startup_error("read the model's configuration"):
            model_class, config = modules.find_architecture(model)
            modules.check_architecture(model_class, config, max_len)
        with as_startup_error("load the model"):
            self.model = modules.load_modules(model_class, config, loader, _ATTENTION)
        self._no_rotary = torch.empty(max_len, 0, device=self.kernels.device)  # the modules have rotated already
        self._decoder_forward = self.model.get_decoder().forward
        with as_startup_error("run the model"), torch.inference_mode():
            calls = self._probe(config, max_len)
        if self.kernels.has_fp8_cache:
            self._load_cache_scales(calls, loader)

    def _load_cache_scales(self, calls: list[_AttentionCall], loader: WeightLoader) -> None:
        weights, names = loader.weights, {module: name for name, module in self.model.named_modules()}
        assert isinstance(weights, Checkpoint)
        weights.rename(canonical_name)
        heads = {call.module: call.keys.shape[1] for call in calls}
        scales = {one: load_cache_scales(loader.under(canonical_name(names[one])), n) for one, n in heads.items()}
        if weights.has_cache_scales and (lacking := [names[one] for one in scales if scales[one] is None]):
            raise StartupError(f"The checkpoint has scales for a cache, but none for {lacking[0]}; {DROP_FLAG}.")
        pairs = zip(self._params, calls, strict=True)
        self._params = [params._replace(cache_scales=scales[call.module]) for params, call in pairs]

    def _probe(self, config: Any, max_len: int) -> list[_AttentionCall]:
        """Learn the layers and the sizes, split the model into decoder and head, and check that all this is sound.

        Returns a call for each layer.
        """
        calls: list[_AttentionCall] = []
        rows = min(_PROBE_ROWS, max_len)

        def attend_to_self(call: _AttentionCall) -> Tensor:
            if reason := _why_unsupported(call):
                raise unsupported_model(config, reason)
            calls.append(call)
            group = call.queries.shape[1] // call.keys.shape[1]
            keys, values = (part.repeat_interleave(group, dim=1) for part in (call.keys, call.values))
            return values * (call.queries + keys).sigmoid()  # shows a change in any of the three

        embedding = self.model.get_input_embeddings()
        positions = torch.arange(rows, device=self.kernels.device)
        token_ids = (positions + 1) * (len(embedding.weight) // (rows + 1))
        expected = self.model(
            input_ids=token_ids[None], position_ids=positions[None], use_cache=False, tercet_attend=attend_to_self
        ).logits[0]
        # In order of call, as a model may run one module several times.
        if not calls:
            raise unsupported_model(config, "it does not use transformers' attention interface")
        windows = self._masked_windows(config, token_ids, max_len)
        self._params, self.cache_specs = [], []
        for index, call in enumerate(calls):
            window = windows[index] if index in windows else _stated_window(call, config.get_text_config())
            _, heads, size = call.keys.shape
            self._params.append(_params(call, window))
            self.cache_specs.append(
                SlidingWindowSpec(heads, size, window) if window else FullAttentionSpec(heads, size)
            )

        by_itself = self.model(input_ids=token_ids[None], use_cache=False, tercet_attend=attend_to_self).logits[0]
        if _differ(by_itself, expected):
            raise unsupported_model(config, "it does not count positions from zero")
        x = embedding(token_ids)
        # However little a row takes from its neighbours outside attention, it takes their NaNs.
        among_nans = torch.where(positions[:, None] == rows // 2, x, torch.nan)
        if self._decode(among_nans, positions, attend_to_self).last_hidden_state[0, rows // 2].isnan().any():
            raise unsupported_model(config, "it has recurrent layers, or others that mix tokens outside attention")
        output = self._decode(x.clone(), positions, attend_to_self)
        backwards = self._decode(x.flip(0), positions.flip(0), attend_to_self)
        if _differ(backwards.last_hidden_state.flip(1), output.last_hidden_state):
            raise unsupported_model(config, "it has recurrent layers or ignores position_ids")

        # With a decoder that hands back its input, the model is its own head, however that scales or caps logits.
        output_class = type(output)
        self.model.get_decoder().forward = lambda *_, inputs_embeds, **__: output_class(last_hidden_state=inputs_embeds)
        if _differ(self.logits(output.last_hidden_state[0]).to(expected.dtype), expected):
            raise unsupported_model(config, "it does not divide into an embedding, a decoder and a head")
        self.hidden_size, self.vocab_size = x.shape[1], expected.shape[1]
        return calls[: len(self._params)]

    def _masked_windows(self, config: Any, token_ids: Tensor, max_len: int) -> dict[int, int]:
        """By the order of attention's calls, for those whose masks can be read."""
        rules: list[masks.MaskRows | None] = []
        shapes: dict[masks.MaskRows, int | None] = {}

        def note_mask(call: _AttentionCall) -> Tensor:
            rules.append(masks.rule_of(call.settings["attention_mask"]))
            return call.queries

        with masks.built_for(_ATTENTION), suppress(Exception):  # a checkpoint's own code may expect other masks
            self.model(input_ids=token_ids[None], use_cache=False, tercet_attend=note_mask)
            shapes = {rule: masks.window_of(rule, max_len) for rule in set(rules) if rule}
        if None in shapes.values():
            raise unsupported_model(config, "its attention mask is neither causal nor a sliding window")
        return {index: shapes[rule] or 0 for index, rule in enumerate(rules) if rule in shapes}

    def _decode(self, x: Tensor, positions: Tensor, attend: _Attend) -> Any:
        return self._decoder_forward(
            inputs_embeds=x[None], position_ids=positions[None], use_cache=False, tercet_attend=attend
        )

    def forward(self, batch: Batch, cache: list[Cache]) -> Tensor:
        layers = zip(self._params, cache, strict=True)

        def attend(call: _AttentionCall) -> Tensor:
            params, layer_cache = next(layers)
            assert isinstance(layer_cache, LayerCache)
            qkv = torch.cat([call.queries, call.keys, call.values], dim=1).flatten(1)
            qkv = qkv.to(self.kernels.activation_dtype).contiguous()
            queries = self.kernels.rope_and_cache(qkv, self._no_rotary, layer_cache, batch, None, params.cache_scales)
            return self.kernels.attention(queries, layer_cache, batch, params)

        x = self.model.get_input_embeddings()(batch.token_ids.clamp(min=0))
        if batch.embeds is not None:
            embeds = batch.embeds[(-1 - batch.token_ids).clamp(min=0)].to(x.dtype)
            x = torch.where(batch.token_ids[:, None] < 0, embeds, x)
        hidden: Tensor = self._decode(x, batch.positions, attend).last_hidden_state[0]
        return hidden

    def logits(self, hidden: Tensor) -> Tensor:
        logits: Tensor = self.model(inputs_embeds=hidden[None], use_cache=False).logits[0]
        return logits.float().contiguous()
