"""The decoder of Idefics3 and SmolVLM: a Llama under another name."""

from tercet.model.config import ModelConfig
from tercet.model.hf_config import text_type
from tercet.runtime.errors import StartupError
from tercet_worker.layers.weights import WeightLoader
from tercet_worker.models.dense.llama import Llama


class Idefics3(Llama):
    body = "model.text_model"

    def __init__(self, model: ModelConfig, loader: WeightLoader) -> None:
        if (kind := text_type(model.hf_config)) != "llama":
            wrapper = model.hf_config["model_type"]
            raise StartupError(f"Tercet runs {wrapper} models whose text model is a llama, not a {kind}.")
        super().__init__(model, loader)
