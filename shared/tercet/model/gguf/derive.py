"""The files of the ordinary model's folder that a GGUF file stands for."""

import json
from collections.abc import Collection
from typing import Any

from tercet.model.checkpoint import Part
from tercet.model.gguf import architectures, tensors, tokenizer
from tercet.model.gguf.file import GgufFile
from tercet.model.gguf.source import ModelTensor
from tercet.model.gguf.vocabulary import Vocabulary, generation_config


def derive(file: GgufFile, parts: Collection[Part]) -> tuple[dict[str, bytes], dict[str, ModelTensor]]:
    """The files by name, and the tensors by transformers' names."""
    files: dict[str, Any] = {}
    found: dict[str, ModelTensor] = {}
    if "model" in parts:
        description = architectures.describe(file)
        file.check_tensors()
        files["config.json"], found = description.config, tensors.by_hf_name(file, description)
    vocabulary = Vocabulary(file)
    files["generation_config.json"] = generation_config(file, vocabulary)
    if "tokenizer" in parts:
        files |= tokenizer.derive(file, vocabulary)
    return {name: (each if isinstance(each, str) else json.dumps(each)).encode() for name, each in files.items()}, found
