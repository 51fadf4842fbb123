"""Encoders that are transformers' own modules. Their rows go into a native decoder."""

import copy
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor, nn
from transformers.initialization import no_init_weights

from tercet.model.media import MediaSpec
from tercet.model.media_items import MediaItem
from tercet_worker.layers.encoder import Work
from tercet_worker.layers.weights import WeightLoader
from tercet_worker.models.fallback.modules import as_startup_error
from tercet_worker.models.media import MediaEncoder
from tercet_worker.models.multimodal.gemma4_vision import load_embedder

_GEMMA4_FRAMES = 3000  # thirty seconds


def _filled(module: nn.Module, loader: WeightLoader) -> Any:
    """Buffers that no checkpoint holds, such as rotary frequencies, keep their precision."""
    kernels = loader.kernels
    tensors = {
        name: loader.copy(name, *blank.shape, dtype=kernels.activation_dtype)
        for name, blank in module.state_dict().items()
    }
    module.load_state_dict(tensors, assign=True)
    return module.to(kernels.device).eval().requires_grad_(False)


class TransformersImageEncoder(MediaEncoder):
    """An item is what the model's own image processor makes of one image."""

    def __init__(self, loader: WeightLoader, spec: MediaSpec, hidden_size: int) -> None:
        super().__init__()
        self._kernels, settings = loader.kernels, copy.deepcopy(dict(spec.config))
        settings.pop("quantization_config", None)
        with as_startup_error("build the vision encoder"), no_init_weights():
            config = transformers.CONFIG_MAPPING[settings["model_type"]].from_dict(settings)
            config.text_config.num_hidden_layers = 0
            wrapper = transformers.AutoModel.from_config(config)
        wrapper.language_model = None
        self.wrapper = _filled(wrapper, loader)

    def takes(self, item: MediaItem) -> bool:
        return "pixel_values" in item.tensors

    def encode(self, item: MediaItem) -> Work[Tensor]:
        inputs = {name: self._kernels.upload(torch.tensor(values)) for name, values in item.tensors.items()}
        inputs["pixel_values"] = inputs["pixel_values"].to(self._kernels.activation_dtype)
        rows: Tensor = self.wrapper.get_image_features(**inputs, return_dict=True).pooler_output[0]
        yield item.num_rows * self.wrapper.config.vision_config.num_hidden_layers
        return rows

    def largest_item(self, kind: str, max_rows: int) -> MediaItem:
        """Its number of rows is not known, and is not needed for measuring."""
        config, side = self.wrapper.config, self.wrapper.config.vision_config.image_size
        if not (grids := getattr(config, "image_grid_pinpoints", None)):
            return MediaItem(kind, {"pixel_values": np.zeros((1, 3, side, side), np.float32)}, 0)
        height, width = max(grids, key=lambda grid: grid[0] * grid[1])
        pixels = np.zeros((1, 1 + height * width // side**2, 3, side, side), np.float32)
        return MediaItem(kind, {"pixel_values": pixels, "image_sizes": np.array([[height, width]])}, 0)


class Gemma4AudioEncoder(MediaEncoder):
    """An item is `features`, float32 `[frames, bins]`. Four frames make a row."""

    def __init__(self, loader: WeightLoader, spec: MediaSpec, hidden_size: int) -> None:
        super().__init__()
        self._kernels = loader.kernels
        with as_startup_error("build the audio encoder"), no_init_weights():
            config = transformers.Gemma4AudioConfig.from_dict(copy.deepcopy(spec.config["audio_config"]))
            tower = transformers.AutoModel.from_config(config)
        self.tower, self._bins = _filled(tower, loader.under("audio_tower")), config.subsampling_conv_channels[0]
        size = config.output_proj_dims
        self.embedder = load_embedder(loader.under("embed_audio"), size, hidden_size, config.rms_norm_eps)

    def takes(self, item: MediaItem) -> bool:
        if (features := item.tensors.get("features")) is None or features.shape[1:] != (self._bins,):
            return False
        return 0 < item.num_rows == -(-len(features) // 4)

    def encode(self, item: MediaItem) -> Work[Tensor]:
        features = self._kernels.upload(torch.tensor(item.tensors["features"])).to(self._kernels.activation_dtype)
        x = self.tower(features[None], features.new_ones(1, len(features), dtype=torch.bool)).last_hidden_state[0]
        yield item.num_rows * len(self.tower.layers)
        rows: Tensor = self.embedder(x.contiguous())
        return rows

    def largest_item(self, kind: str, max_rows: int) -> MediaItem:
        rows = min(_GEMMA4_FRAMES // 4, max_rows)
        return MediaItem(kind, {"features": np.zeros((4 * rows, self._bins), np.float32)}, rows)
