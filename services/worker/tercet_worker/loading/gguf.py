"""A GGUF file's weights, as transformers would have saved them."""

import math
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from tercet.model.gguf.source import KEYS_UP, VALUES_UP, ModelTensor, indices, read_tensors
from tercet.runtime.errors import StartupError
from tercet_worker.kernels.quantized_weight import Weight, widen
from tercet_worker.loading.checkpoint import StoredTensor, StoredWeights
from tercet_worker.quantization.gguf import read_blocks

_DTYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


def open_weights(folder: Path) -> StoredWeights:
    tensors = {name: _describe(tensor) for name, tensor in read_tensors(folder).items()}
    for module in [name.removesuffix(KEYS_UP) for name in tensors if name.endswith(f".{KEYS_UP}")]:
        keys, values = tensors.pop(module + KEYS_UP), tensors.pop(module + VALUES_UP)
        heads, rank, size = keys.shape
        shape, dtype = (heads * (size + values.shape[1]), rank), values.dtype or torch.float32
        read = partial(_join_heads, keys, values)
        tensors[f"{module}kv_b_proj.weight"] = StoredTensor(keys.name, shape, dtype, keys.nbytes + values.nbytes, read)
    return StoredWeights(tensors, "gguf")


def _describe(tensor: ModelTensor) -> StoredTensor:
    stored, shape = tensor.stored, tensor.shape
    nbytes = stored.nbytes // stored.shape[0] * shape[0]
    return StoredTensor(stored.name, shape, _DTYPES.get(stored.type), nbytes, partial(_read, tensor))


def _join_heads(keys: StoredTensor, values: StoredTensor) -> Tensor:
    """Latent attention holds these widened in any case."""
    key_up, value_up = (widen(half.read(), torch.float32).view(half.shape) for half in (keys, values))
    if not (joined := torch.cat([key_up.mT, value_up], dim=1)).isfinite().all():
        raise StartupError(f"{keys.name} or {values.name} has values that are NaN or infinite; download it again.")
    return joined.flatten(0, 1)


def _read(tensor: ModelTensor) -> Weight:
    (stored, changes), shape = tensor, tensor.shape
    raw, block = np.frombuffer(stored.map(), np.uint8).reshape(stored.shape[0], -1), stored.block_values
    if changes.rows:  # a row is whole blocks, so it moves with its scales
        raw = raw[indices(changes.rows)]
    inputs = None
    if changes.columns:
        order = np.array(indices(changes.columns)).reshape(-1, block)
        if np.array_equal(order, order[:, :1] // block * block + np.arange(block)):
            raw = raw.reshape(len(raw), len(order), -1).take(order[:, 0] // block, axis=1)
        else:  # blocks cannot be divided, so the inputs are put in their order instead
            inputs = torch.from_numpy(order.ravel().argsort())
    if stored.type not in _DTYPES:
        weight = read_blocks(stored.type, raw.reshape(math.prod(shape) // block, -1), math.prod(shape[:-1]))
        return replace(weight, column_inputs=inputs)
    # Copied, since a back end may keep it, and a mapping holds its file open.
    values = torch.from_numpy(raw.flatten()).view(_DTYPES[stored.type]).view(shape)
    if not changes.exponentiated:
        return values.float() - changes.added if changes.added else values
    if not (values <= 0).all():
        raise StartupError(f"{stored.name} has rates of decay that are not negative; download it again.")
    return values.double().neg().log().float()
