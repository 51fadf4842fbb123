"""Models with no weights, on the meta device."""

import json

import torch

from tercet.model.config import ModelConfig
from tercet_worker.layers.weights import WeightLoader
from tercet_worker.loading.rank_count import ShapeKernels
from tercet_worker.models import registry


class MetaWeights(dict):
    """Notes the shape of each tensor that is taken, and holds no values."""

    names = ()

    def take(self, name, *shape):
        assert name not in self
        self[name] = shape
        return torch.empty(shape, device="meta")

    take_weight = take

    def discard(self, *suffixes):
        pass


def build_on_meta(folder, config, max_model_len=None):
    """The model that this config.json makes, and the shapes of the tensors that it takes."""
    (folder / "config.json").write_text(json.dumps(config))
    shapes, kernels = MetaWeights(), ShapeKernels(torch.device("meta"), torch.bfloat16)
    model = ModelConfig.from_folder(folder, max_model_len=max_model_len)
    return registry.build(model, WeightLoader(shapes, kernels)), shapes
