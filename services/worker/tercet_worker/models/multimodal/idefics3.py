"""Idefics3 and SmolVLM: a Llama that sees through a SigLIP encoder."""

from tercet.model.config import ModelConfig
from tercet.model.hf_config import text_type
from tercet.runtime.errors import StartupError
from tercet_worker.layers.weights import WeightLoader
from tercet_worker.models.dense.llama import Llama
from tercet_worker.models.multimodal.siglip import SiglipEncoder


class Idefics3(Llama):
    body = "model.text_model"

    def __init__(self, model: ModelConfig, loader: WeightLoader) -> None:
        if (kind := text_type(model.hf_config)) != "llama":
            wrapper = model.hf_config["model_type"]
            raise StartupError(f"Tercet runs {wrapper} models whose text model is a llama, not a {kind}.")
        super().__init__(model, loader)
        if model.vision and not model.pooling and self.stage.is_first:
            whole = WeightLoader(loader.weights, loader.kernels, widened=True)  # neither split nor quantized
            self.vision = SiglipEncoder(whole.under("model"), model.vision, self.hidden_size)
