"""From pixels to rows of a prompt: a SigLIP encoder, and a projection of merged patches.

Every rank holds all of it, and computes the same rows.
"""

import torch
from torch import Tensor, nn

from tercet.model.vision import VisionSpec
from tercet.runtime.errors import StartupError
from tercet_worker.kernels.base import Activation, Batch, CacheShape, LayerCache
from tercet_worker.layers.attention import EncoderAttention
from tercet_worker.layers.mlp import EncoderMLP
from tercet_worker.layers.norm import load_layer_norm
from tercet_worker.layers.weights import WeightLoader
from tercet_worker.models.base import VisionEncoder

_BLOCK_SIZE = 32
_ACTIVATIONS: dict[str, Activation] = {"gelu_pytorch_tanh": "gelu_tanh", "gelu": "gelu", "quick_gelu": "quick_gelu"}


class SiglipLayer(nn.Module):
    def __init__(self, loader: WeightLoader, spec: VisionSpec) -> None:
        super().__init__()
        config, self.kernels = spec.tower, loader.kernels
        size, eps, activation = config["hidden_size"], config["layer_norm_eps"], _ACTIVATIONS[config["hidden_act"]]
        qkv, heads, patches = ("q_proj", "k_proj", "v_proj"), config["num_attention_heads"], spec.patches_per_side**2
        self.attention_norm = load_layer_norm(loader.under("layer_norm1"), size, eps)
        self.attention = EncoderAttention(loader.under("self_attn"), qkv, "out_proj", size, heads, patches)
        self.mlp_norm = load_layer_norm(loader.under("layer_norm2"), size, eps)
        self.mlp = EncoderMLP(loader.under("mlp"), "fc1", "fc2", size, config["intermediate_size"], activation)

    def forward(self, x: Tensor, residual: Tensor, cache: LayerCache, batch: Batch) -> tuple[Tensor, Tensor]:
        x, residual = self.kernels.layer_norm(x, self.attention_norm, residual)
        x, residual = self.kernels.layer_norm(self.attention.forward(x, cache, batch), self.mlp_norm, residual)
        return self.mlp.forward(x), residual


class SiglipEncoder(VisionEncoder):
    def __init__(self, loader: WeightLoader, spec: VisionSpec, hidden_size: int) -> None:
        super().__init__()
        config, kernels, tower = spec.tower, loader.kernels, loader.under("vision_model")
        if config["hidden_act"] not in _ACTIVATIONS:
            raise StartupError(f"Tercet has no vision tower with the activation {config['hidden_act']}.")
        self.kernels, self.tile_size, self.rows_per_tile = kernels, spec.tile_size, spec.rows_per_tile
        self.side, self.patch_size, self.merge = spec.patches_per_side, config["patch_size"], spec.merge
        size, device, dtype = config["hidden_size"], kernels.device, kernels.activation_dtype

        self.levels = _levels(spec).to(device, dtype)
        filters = tower.take("embeddings.patch_embedding.weight", size, 3, self.patch_size, self.patch_size)
        self.patch_embedding = kernels.matrix(filters.flatten(1), tower.take("embeddings.patch_embedding.bias", size))
        positions = tower.copy("embeddings.position_embedding.weight", self.side**2, size, dtype=dtype)
        self.positions = positions[_position_ids(self.side).to(device)]
        layers = [SiglipLayer(tower.under(f"encoder.layers.{i}"), spec) for i in range(config["num_hidden_layers"])]
        self.layers = nn.ModuleList(layers)
        self.final_norm = load_layer_norm(tower.under("post_layernorm"), size, config["layer_norm_eps"])
        projection = loader.take("connector.modality_projection.proj.weight", hidden_size, size * self.merge**2)
        self.projection = kernels.matrix(projection)

        self.batch = _one_sequence(self.side**2, device)
        cache_spec = layers[0].attention.cache_spec
        shape = CacheShape(1, cache_spec.num_kv_heads, cache_spec.head_size, _BLOCK_SIZE)
        [self.cache] = kernels.new_cache(shape, len(self.batch.block_ids))

    def forward(self, pixels: Tensor) -> Tensor:
        x, residual = self.kernels.linear(self._patches(pixels), self.patch_embedding), self.positions
        for layer in self.layers:
            x, residual = layer.forward(x, residual, self.cache, self.batch)
        x, _ = self.kernels.layer_norm(x, self.final_norm, residual)
        squares = x.view(self.side // self.merge, self.merge, self.side // self.merge, -1).transpose(1, 2)
        return self.kernels.linear(squares.reshape(self.rows_per_tile, -1), self.projection).float()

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
