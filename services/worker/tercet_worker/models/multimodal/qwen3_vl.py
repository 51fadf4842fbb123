"""The decoders of Qwen3-VL: Qwen3's, whose first layers each get further features of an image's rows (DeepStack)."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from tercet.model.config import ModelConfig
from tercet_worker.kernels.base import Batch, Cache
from tercet_worker.kernels.operations.elementwise import ElementwiseOperations
from tercet_worker.layers.weights import WeightLoader
from tercet_worker.models.dense.qwen3 import Qwen3
from tercet_worker.models.moe.qwen3_moe import Qwen3Moe
from tercet_worker.models.multimodal.qwen3_vision import deepstack_layers


class Qwen3VL(Qwen3):
    defaults = Qwen3.defaults | {"rope_theta": 500000.0}
    mrope_sections = 24, 20, 20

    def __init__(self, model: ModelConfig, loader: WeightLoader) -> None:
        self._depth = len(deepstack_layers(model.media)) if model.media else 0
        self.elementwise = loader.kernels.operations(ElementwiseOperations)
        super().__init__(model, loader)
        # A recorded step reads it where it lies. Rows of text have zeros.
        self._features = torch.zeros(self._depth, 0, self.hidden_size, device=self.kernels.device)
        self._used_rows = 0

    def can_start_stage(self, index: int) -> bool:
        return index >= self._depth

    def reserve_rows(self, max_rows: int) -> None:
        super().reserve_rows(max_rows)
        if self.stage.is_first and max_rows > self._features.shape[1]:
            shape = self._depth, max_rows, self.hidden_size
            self._features = self._features.new_zeros(shape, dtype=self.kernels.activation_dtype)

    def prepare(self, batch: Batch) -> Batch:
        if self._used_rows:
            self._features[:, : self._used_rows] = self._used_rows = 0
        if self.stage.is_first and batch.embeds is not None and batch.embeds.shape[1] > self.hidden_size:
            levels = batch.embeds.unflatten(1, (-1, self.hidden_size)).transpose(0, 1)
            self._used_rows, own = len(batch.token_ids), levels[1:, (-1 - batch.token_ids).clamp(min=0)]
            self._features[:, : self._used_rows] = torch.where(batch.token_ids[:, None] < 0, own, 0)
            batch = batch._replace(embeds=levels[0].contiguous())
        return super().prepare(batch)

    def streams(self, batch: Batch, cache: list[Cache]) -> Iterator[tuple[Tensor, Tensor | None]]:
        x, residual = self.embed(batch), None
        features = list(self._features[:, : len(x)]) if self._features.numel() else []
        for layer, layer_cache in zip(self.layers, self.layer_caches(cache), strict=True):
            yield x, residual
            x, residual = layer.forward(x, residual, layer_cache, batch)
            if features:
                x = self.elementwise.add(x, features.pop(0))
        yield x, residual


class Qwen3VLMoe(Qwen3VL, Qwen3Moe):
    defaults = {
        "rope_theta": 500000.0,
        "num_key_value_heads": 16,
        "num_experts": 60,
        "num_experts_per_tok": 4,
        "moe_intermediate_size": 1408,
        "decoder_sparse_step": 1,
    }

    @classmethod
    def with_defaults(cls, hf_config: Mapping[str, Any]) -> dict[str, Any]:
        return super().with_defaults(hf_config) | {"norm_topk_prob": True}  # whatever the file says
