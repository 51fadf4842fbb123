"""A GGUF file's weights, as transformers would have saved them."""

import math
from functools import partial
from pathlib import Path

import numpy as np
import torch

from tercet.model.gguf.source import ModelTensor, read_tensors
from tercet_worker.kernels.quantized_weight import Weight
from tercet_worker.loading.checkpoint import StoredTensor, StoredWeights
from tercet_worker.quantization.gguf import read_blocks

_DTYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


def open_weights(folder: Path) -> StoredWeights:
    tensors = {}
    for name, tensor in read_tensors(folder).items():
        stored, read = tensor.stored, partial(_read, tensor)
        tensors[name] = StoredTensor(stored.name, stored.shape, _DTYPES.get(stored.type), stored.nbytes, read)
    return StoredWeights(tensors, "gguf")


def _read(tensor: ModelTensor) -> Weight:
    stored, heads, added = tensor
    raw = np.frombuffer(stored.map(), np.uint8)
    rows = stored.shape[0]
    if heads:  # a row is whole blocks, so it moves with its scales
        raw = np.ascontiguousarray(raw.reshape(heads, rows // heads // 2, 2, -1).swapaxes(1, 2))
    if stored.type not in _DTYPES:
        return read_blocks(stored.type, raw.reshape(math.prod(stored.shape) // stored.block_values, -1), rows)
    values = torch.from_numpy(raw.reshape(-1)).view(_DTYPES[stored.type]).view(stored.shape)
    return values.float() - added if added else values
