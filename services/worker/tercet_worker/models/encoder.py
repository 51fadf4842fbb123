"""The encoder that every native family is a case of.

A prompt is computed in one step, so no layer's keys and values outlive the layer, and one layer of cache serves all.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from tercet.model.pooling.spec import PoolingSpec, first_position
from tercet_worker.config import PoolingParams
from tercet_worker.distributed.group import SINGLE_RANK
from tercet_worker.kernels.base import Batch, CacheShape, Kernels, LayerCache, LayerNorm, Matrix
from tercet_worker.layers.parameters import Parameters
from tercet_worker.layers.pooler import Pooled, projection, type_ids
from tercet_worker.models.base import WeightSource
from tercet_worker.models.encoder_families import ACTIVATIONS, EncoderFamily
from tercet_worker.models.families import Config
from tercet_worker.models.weights import discard_outside, names_in


class _Reader:
    def __init__(self, weights: WeightSource, kernels: Kernels, config: Config, int8: bool) -> None:
        self.weights, self.kernels, self.config = weights, kernels, config
        self.pack = Parameters(weights, kernels, SINGLE_RANK, "", int8).matrix
        self._names = set(names_in(weights))

    def affine(self, module: str, height: int, width: int) -> tuple[Tensor, Tensor]:
        return self.weights.take(f"{module}.weight", height, width), self.weights.take(f"{module}.bias", height)

    def matrix(self, module: str, height: int, width: int) -> Matrix:
        return self.pack(*self.affine(module, height, width))

    def copy(self, name: str, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return self.weights.take(name, *shape).to(self.kernels.device, dtype, copy=True)

    def norm(self, module: str) -> LayerNorm:
        parts = ("gamma", "beta") if f"{module}.gamma" in self._names else ("weight", "bias")
        weight, bias = (self.copy(f"{module}.{part}", self.config["hidden_size"]) for part in parts)
        return LayerNorm(weight, bias, self.config["layer_norm_eps"])


class _Layer(nn.Module):
    def __init__(self, family: EncoderFamily, source: _Reader, prefix: str, no_rotary: Tensor) -> None:
        super().__init__()
        config, self.kernels, self.no_rotary = source.config, source.kernels, no_rotary
        size, inner = config["hidden_size"], config["intermediate_size"]
        self.scale, self.activation = (size // config["num_attention_heads"]) ** -0.5, ACTIVATIONS[config["hidden_act"]]
        weights, biases = zip(*(source.affine(prefix + module, size, size) for module in family.qkv), strict=True)
        self.qkv = source.pack(torch.cat(weights), torch.cat(biases))
        self.output = source.matrix(prefix + family.output, size, size)
        self.after_attention = source.norm(prefix + family.after_attention)
        self.up = source.matrix(prefix + family.up, inner, size)
        self.down = source.matrix(prefix + family.down, size, inner)
        self.after_mlp = source.norm(prefix + family.after_mlp)

    def forward(self, x: Tensor, cache: LayerCache, batch: Batch) -> Tensor:
        kernels = self.kernels
        queries = kernels.rope_and_cache(kernels.linear(x, self.qkv), self.no_rotary, cache, batch)
        attended = kernels.linear(kernels.attention(queries, cache, batch, self.scale, causal=False), self.output)
        x = kernels.add_layer_norm(attended, x, self.after_attention)[0]
        transformed = kernels.linear(kernels.linear(x, self.up, self.activation), self.down)
        return kernels.add_layer_norm(transformed, x, self.after_mlp)[0]


class Encoder(Pooled):
    def __init__(
        self,
        family: EncoderFamily,
        config: Config,
        spec: PoolingSpec,
        weights: WeightSource,
        kernels: Kernels,
        *,
        int8: bool = False,
    ) -> None:
        super().__init__(spec, kernels)
        config = family.complete(config)
        source, size = _Reader(weights, kernels, config, int8), config["hidden_size"]
        self.vocab_size, self.hidden_size, self.num_heads = config["vocab_size"], size, config["num_attention_heads"]
        self.first_position, self.num_types = first_position(config), config["type_vocab_size"]
        body = family.prefix if any(name.startswith(family.prefix) for name in names_in(weights)) else ""

        def table(kind: str, height: int, dtype: torch.dtype = torch.float32) -> Tensor:
            return source.copy(f"{body}embeddings.{kind}_embeddings.weight", height, size, dtype=dtype)

        self.words = table("word", self.vocab_size, kernels.dtype)
        self.positions = table("position", config["max_position_embeddings"])
        self.types = table("token_type", self.num_types) if self.num_types else None
        self.norm = source.norm(f"{body}embeddings.LayerNorm")
        no_rotary = torch.empty(len(self.positions), 0, device=kernels.device)
        self.layers = nn.ModuleList(
            _Layer(family, source, f"{body}{family.layers}.{index}.", no_rotary)
            for index in range(config["num_hidden_layers"])
        )
        if spec.head == "sequence":
            dense = source.affine(family.head_dense.format(body=body), size, size)
            self.steps.append(projection(kernels, *dense, family.head_activation))
        if spec.head != "none":
            module = family.head_output if spec.head == "sequence" else "classifier"
            self.steps.append(projection(kernels, *source.affine(module, spec.output_size, size)))
        discard_outside(weights, body + family.layers)

    def cache_shape(self, block_size: int) -> CacheShape:
        return CacheShape(1, self.num_heads, self.hidden_size // self.num_heads, block_size)

    def prepare(self, batch: Batch, inputs: Sequence[PoolingParams]) -> Batch:
        x = self.words.index_select(0, batch.token_ids).float()
        if self.types is not None:
            if self.num_types > 1 and any(given.type_ids for given in inputs):
                types = type_ids(inputs, batch.row_starts.tolist(), self.num_types)
                x += self.types.index_select(0, self.kernels.upload(types))
            else:
                x += self.types[0]
        x += self.positions.index_select(0, self._positions(batch))
        return batch._replace(embeds=x)

    def _positions(self, batch: Batch) -> Tensor:
        if not self.first_position:
            return batch.positions
        # A padding token within the text has the position of its own id, and is not counted.
        padding = self.first_position - 1
        real = (batch.token_ids != padding).long()
        counts = real.cumsum(0)
        first_rows = torch.arange(len(real), device=real.device) - batch.positions
        return (counts - (counts - real)[first_rows]) * real + padding

    def forward(self, batch: Batch, cache: list[LayerCache]) -> Tensor:
        x = self.kernels.layer_norm(self.kernels.input_embeds(batch, self.hidden_size), self.norm)
        for layer in self.layers:
            x = layer(x, cache[0], batch)
        return x
