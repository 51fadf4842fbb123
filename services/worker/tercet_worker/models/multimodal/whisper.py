"""Whisper: a decoder that attends to an encoded window of audio.

A sequence starts with the window's rows. Their slots in the cache hold the keys and values of cross-attention, and the
tokens' slots those of self-attention. So a window is paged, shared, preempted and routed as any prefix is.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from tercet.model.config import ModelConfig
from tercet.model.media import AUDIO
from tercet.runtime.errors import StartupError
from tercet_worker.kernels.base import AttentionParams, Batch, Cache, LayerCache
from tercet_worker.kv_cache.spec import FullAttentionSpec
from tercet_worker.layers.cache_scales import load_cache_scales
from tercet_worker.layers.encoder import Linear, activation_named
from tercet_worker.layers.norm import load_layer_norm
from tercet_worker.layers.weights import Checkpoint, WeightLoader
from tercet_worker.models.base import EncoderDecoderModel
from tercet_worker.models.media import MediaInputs
from tercet_worker.models.multimodal.whisper_encoder import EPS, QKV_BIASES, WhisperEncoder

_HEAD, _EMBEDDINGS = "proj_out.weight", "model.decoder.embed_tokens.weight"


class _Layer(nn.Module):
    def __init__(self, loader: WeightLoader, config: Mapping[str, Any]) -> None:
        super().__init__()
        size, inner, self.kernels = config["d_model"], config["decoder_ffn_dim"], loader.kernels
        names = "self_attn_layer_norm", "encoder_attn_layer_norm", "final_layer_norm"
        self.norms = [load_layer_norm(loader.under(name), size, EPS) for name in names]
        self.qkv = Linear.stack(loader.under("self_attn"), QKV_BIASES, size)
        self.output = Linear.load(loader.under("self_attn.out_proj"), size, size)
        self.cross_queries = Linear.load(loader.under("encoder_attn.q_proj"), size, size)
        self.cross_kv = Linear.stack(loader.under("encoder_attn"), {"k_proj": False, "v_proj": True}, size)
        self.cross_output = Linear.load(loader.under("encoder_attn.out_proj"), size, size)
        self.up = Linear.load(loader.under("fc1"), size, inner, activation_named(config["activation_function"]))
        self.down = Linear.load(loader.under("fc2"), inner, size)
        heads, window = config["decoder_attention_heads"], config["max_source_positions"]
        own, cross = (load_cache_scales(loader.under(name), heads) for name in ("self_attn", "encoder_attn"))
        self._own = AttentionParams((size // heads) ** -0.5, first_key=window, cache_scales=own)
        self._cross = AttentionParams(self._own.scale, num_keys=window, cache_scales=cross)
        self._no_rotary = torch.empty(0, 0, device=self.kernels.device)

    def write_cross_cache(self, encoded: Tensor, cache: LayerCache, batch: Batch) -> None:
        qkv = torch.cat([encoded, self.cross_kv.forward(encoded)], dim=1)  # no query is used
        self.kernels.rope_and_cache(qkv, self._no_rotary, cache, batch, None, self._cross.cache_scales)

    def forward(self, x: Tensor, residual: Tensor, cache: LayerCache, batch: Batch) -> tuple[Tensor, Tensor]:
        kernels = self.kernels
        x, residual = kernels.layer_norm(x, self.norms[0], residual)
        x = kernels.rope_and_cache(self.qkv.forward(x), self._no_rotary, cache, batch, None, self._own.cache_scales)
        x = self.output.forward(kernels.attention(x, cache, batch, self._own))
        x, residual = kernels.layer_norm(x, self.norms[1], residual)
        x = self.cross_output.forward(kernels.attention(self.cross_queries.forward(x), cache, batch, self._cross))
        x, residual = kernels.layer_norm(x, self.norms[2], residual)
        return self.down.forward(self.up.forward(x)), residual


class Whisper(EncoderDecoderModel):
    def __init__(self, model: ModelConfig, loader: WeightLoader) -> None:
        super().__init__()
        if loader.group.world_size > 1:
            raise StartupError(
                "Tercet cannot split Whisper; set --tensor-parallel-size and --pipeline-parallel-size to 1."
            )
        assert model.media
        config, body, self.kernels = model.media.audio, loader.under("model.decoder"), loader.kernels
        size, heads = config["d_model"], config["decoder_attention_heads"]
        self.vocab_size, self.hidden_size, self.encoder_rows = model.vocab_size, size, config["max_source_positions"]
        encoder = WhisperEncoder(loader.under("model.encoder"), config)
        self.media = MediaInputs({AUDIO: encoder}, size, whole_kinds=(AUDIO,), max_whole_rows=self.encoder_rows)

        weights = loader.weights
        is_copy = isinstance(weights, Checkpoint) and loader.has(_HEAD) and weights.are_equal(_HEAD, _EMBEDDINGS)
        tied = config.get("tie_word_embeddings", True) and (is_copy or not loader.has(_HEAD))
        self.embedding = self.kernels.compact_matrix(loader.for_head().take_weight(_EMBEDDINGS, self.vocab_size, size))
        self.head = (
            self.embedding
            if tied
            else self.kernels.compact_matrix(loader.for_head().take_weight(_HEAD, self.vocab_size, size))
        )
        weights.discard(_HEAD)
        dtype = self.kernels.activation_dtype
        self.positions = body.copy("embed_positions.weight", config["max_target_positions"], size, dtype=dtype)
        self._step_positions = self.positions[:0]  # a recorded step reads it where it lies
        layers = [_Layer(body.under(f"layers.{index}"), config) for index in range(config["decoder_layers"])]
        self.layers, self.final_norm = nn.ModuleList(layers), load_layer_norm(body.under("layer_norm"), size, EPS)
        self.cache_specs = [FullAttentionSpec(heads, size // heads)] * len(layers)

    def reserve_rows(self, max_rows: int) -> None:
        if max_rows > len(self._step_positions):
            self._step_positions = self.positions.new_zeros(max_rows, self.hidden_size)

    def prepare(self, batch: Batch) -> Batch:
        places = (batch.positions - self.encoder_rows).clamp_(min=0)  # padding and dummy rows have no window
        torch.index_select(self.positions, 0, places, out=self._step_positions[: len(places)])
        return batch

    def write_cross_cache(self, batch: Batch, cache: list[Cache]) -> None:
        encoded = self.kernels.input_embeds(batch, self.hidden_size)
        for layer, layer_cache in zip(self.layers, cache, strict=True):
            assert isinstance(layer, _Layer)
            assert isinstance(layer_cache, LayerCache)
            layer.write_cross_cache(encoded, layer_cache, batch)

    def forward(self, batch: Batch, cache: list[Cache]) -> Tensor:
        x, residual = self.kernels.embed(self.embedding, batch), self._step_positions[: len(batch.token_ids)]
        for layer, layer_cache in zip(self.layers, cache, strict=True):
            x, residual = layer.forward(x, residual, layer_cache, batch)
        return self.kernels.layer_norm(x, self.final_norm, residual)[0]

    def logits(self, hidden: Tensor) -> Tensor:
        return self.kernels.linear(hidden, self.head).float()
