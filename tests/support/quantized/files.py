"""Reading and changing what a maker wrote."""

import contextlib
import json

from safetensors.torch import load_file, save_file


def read_tensors(folder):
    return {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}


@contextlib.contextmanager
def editing(folder):
    """Gives the tensors and the quantization_config, and saves them afterwards."""
    tensors, config = read_tensors(folder), json.loads((folder / "config.json").read_text())
    yield tensors, config.setdefault("quantization_config", {})
    if not config["quantization_config"]:
        del config["quantization_config"]
    save_file({name: part.contiguous() for name, part in tensors.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))


def load_source(folder, dtype):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).requires_grad_(False)
