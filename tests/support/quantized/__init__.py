"""One tiny model in every quantized format, each written and decoded by the library that users make it with.

A maker is a module here. Its `FORMATS` maps names to settings, and its `write(source, folder, settings)` saves the
checkpoint and returns the weights as that library decodes them, by transformers' names.
"""

import importlib
import subprocess
import sys
from pathlib import Path

import torch

from tests.support.models import save_tiny_llama
from tests.support.quantized.files import load_source

MAKERS = "compressed_tensors", "auto_round", "modelopt", "transformers_fp8"
_ISOLATED = "auto_round", "modelopt"  # importing them patches transformers, so they get a process of their own
FORMATS = {name: maker for maker in MAKERS for name in importlib.import_module(f"{__name__}.{maker}").FORMATS}
SHAPE = {"hidden_size": 256, "intermediate_size": 384, "num_attention_heads": 4, "initializer_range": 0.04}
"""The second of two ranks starts within a group of 128, and the vocabulary of 301 does not divide between them."""


def write_all(maker, root):
    module = importlib.import_module(f"{__name__}.{maker}")
    for name, settings in module.FORMATS.items():
        torch.save(module.write(root / "source", root / name, settings), root / f"{name}.pt")


class Checkpoints:
    """Makes each on first use."""

    def __init__(self, root):
        self._root, self.source = root, root / "source"
        save_tiny_llama(self.source, torch.bfloat16, attention_bias=True, **SHAPE)

    def folder(self, name):
        if (self._root / f"{name}.pt").exists():
            pass
        elif (maker := FORMATS[name]) in _ISOLATED:
            program = f"import sys, pathlib, {__name__} as q; q.write_all(sys.argv[1], pathlib.Path(sys.argv[2]))"
            repository = Path(__file__).parents[3]
            done = subprocess.run(
                [sys.executable, "-c", program, maker, self._root], cwd=repository, capture_output=True, text=True
            )
            assert done.returncode == 0, done.stderr[-3000:]
        else:
            write_all(maker, self._root)
        return self._root / name

    def decoded(self, name):
        """float32 tensors by name. They include all that the format changes."""
        self.folder(name)
        return {key: tensor.float() for key, tensor in torch.load(self._root / f"{name}.pt").items()}

    def reference(self, name):
        """transformers' model with those weights."""
        model = load_source(self.source, torch.float32)
        assert not model.load_state_dict(self.decoded(name), strict=False).unexpected_keys
        return model
