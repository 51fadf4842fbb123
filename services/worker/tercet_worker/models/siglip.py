"""Idefics3's and SmolVLM's way from pixels to rows: a SigLIP encoder, and a projection of merged patches.

Every rank holds all of it, and computes the same rows.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from tercet.model.vision import VisionSpec
from tercet.runtime.errors import StartupError
from tercet_worker.kernels.base import Activation, Batch, CacheShape, Kernels, LayerNorm, Matrix
from tercet_worker.models.base import Vision, WeightSource

_BLOCK_SIZE = 32
_ACTIVATIONS: dict[str, Activation] = {"gelu_pytorch_tanh": "gelu_tanh", "gelu": "gelu", "quick_gelu": "quick_gelu"}


class _Layer(NamedTuple):
    before_attention: LayerNorm
    qkv: Matrix
    output: Matrix
    before_mlp: LayerNorm
    up: Matrix
    down: Matrix


class SiglipTower(Vision):
    def __init__(self, spec: VisionSpec, weights: WeightSource, kernels: Kernels, hidden_size: int) -> None:
        super().__init__()
        tower, device = spec.tower, kernels.device
        width, inner, heads = tower["hidden_size"], tower["intermediate_size"], tower["num_attention_heads"]
        if tower["hidden_act"] not in _ACTIVATIONS:
            raise StartupError(f"Tercet has no vision tower with the activation {tower['hidden_act']}.")
        self.kernels, self.activation = kernels, _ACTIVATIONS[tower["hidden_act"]]
        self.tile_size, self.rows_per_tile = spec.tile_size, spec.rows_per_tile
        self.side, self.patch_size, self.merge = spec.patches_per_side, tower["patch_size"], spec.merge

        def take(name: str, *shape: int) -> Tensor:
            return weights.take(f"model.vision_model.{name}", *shape)

        def matrix(modules: list[str], height: int, *rest: int) -> Matrix:
            weight = torch.cat([take(f"{module}.weight", height, *rest) for module in modules]).flatten(1)
            return kernels.matrix(weight, torch.cat([take(f"{module}.bias", height) for module in modules]))

        def norm(module: str) -> LayerNorm:
            weight, bias = (take(f"{module}.{part}", width) for part in ("weight", "bias"))
            weight, bias = (tensor.to(device, torch.float32, copy=True) for tensor in (weight, bias))
            return LayerNorm(weight, bias, tower["layer_norm_eps"])

        self.levels = _levels(spec).to(device, kernels.activation_dtype)
        self.patch_embedding = matrix(["embeddings.patch_embedding"], width, 3, self.patch_size, self.patch_size)
        positions = take("embeddings.position_embedding.weight", self.side**2, width)
        self.positions = positions.to(device, kernels.activation_dtype)[_position_ids(self.side).to(device)]
        self.layers = [
            _Layer(
                norm(f"{name}.layer_norm1"),
                matrix([f"{name}.self_attn.{part}_proj" for part in "qkv"], width, width),
                matrix([f"{name}.self_attn.out_proj"], width, width),
                norm(f"{name}.layer_norm2"),
                matrix([f"{name}.mlp.fc1"], inner, width),
                matrix([f"{name}.mlp.fc2"], width, inner),
            )
            for name in (f"encoder.layers.{index}" for index in range(tower["num_hidden_layers"]))
        ]
        self.last_norm = norm("post_layernorm")
        self.projection = kernels.matrix(
            weights.take("model.connector.modality_projection.proj.weight", hidden_size, width * self.merge**2)
        )

        # No layer reads another's keys and values, so one layer's room serves them all.
        self.batch = _one_sequence(self.side**2, device)
        (self.cache,) = kernels.new_cache(CacheShape(1, heads, width // heads, _BLOCK_SIZE), len(self.batch.block_ids))
        self.no_rotary = torch.empty(self.side**2, 0, device=device)

    def forward(self, pixels: Tensor) -> Tensor:
        kernels, cache, batch = self.kernels, self.cache, self.batch
        x, residual = kernels.linear(self._patches(pixels), self.patch_embedding), self.positions
        for layer in self.layers:
            x, residual = kernels.add_layer_norm(x, residual, layer.before_attention)
            queries = kernels.rope_and_cache(kernels.linear(x, layer.qkv), self.no_rotary, cache, batch)
            x = kernels.attention(queries, cache, batch, cache.shape.head_size**-0.5, causal=False)
            x, residual = kernels.add_layer_norm(kernels.linear(x, layer.output), residual, layer.before_mlp)
            x = kernels.linear(kernels.linear(x, layer.up, self.activation), layer.down)
        x, _ = kernels.add_layer_norm(x, residual, self.last_norm)
        squares = x.view(self.side // self.merge, self.merge, self.side // self.merge, -1).transpose(1, 2)
        return kernels.linear(squares.reshape(self.rows_per_tile, -1), self.projection).float()

    def _patches(self, pixels: Tensor) -> Tensor:
        """`[patches, 3 * patch_size ** 2]`, normalized. Pixels beyond the last whole patch are left out."""
        side, size = self.side, self.patch_size
        values = self.levels.gather(0, pixels[: side * size, : side * size].reshape(-1, 3).long())
        return values.view(side, size, side, size, 3).permute(0, 2, 4, 1, 3).reshape(side * side, -1)


def _levels(spec: VisionSpec) -> Tensor:
    """`[256, 3]`: what the image processor makes of each level of each channel."""
    config, levels = spec.processor, torch.arange(256, dtype=torch.float64)[:, None].repeat(1, 3)
    if config.get("do_rescale", True):
        levels *= config.get("rescale_factor", 1 / 255)
    if config.get("do_normalize", True):
        levels = (levels - torch.tensor(config.get("image_mean", 0.5))) / torch.tensor(config.get("image_std", 0.5))
    return levels


def _position_ids(side: int) -> Tensor:
    """Each patch's entry in the table. The model finds it from a float32 fraction, whose rounding shifts some."""
    places = torch.bucketize(
        torch.arange(side) * (1 / torch.tensor(side)), torch.arange(1 / side, 1, 1 / side), right=True
    )
    return (places[:, None] * side + places).flatten()


def _one_sequence(rows: int, device: torch.device) -> Batch:
    places, blocks = torch.arange(rows, device=device), torch.arange(-(-rows // _BLOCK_SIZE), device=device)
    row_starts, block_starts = (torch.tensor([0, end], device=device) for end in (rows, len(blocks)))
    return Batch(torch.zeros_like(places), places, places, row_starts, block_starts, blocks, max_query_len=rows)
