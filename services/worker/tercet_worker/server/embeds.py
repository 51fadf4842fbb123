"""Reads callers' prompt embeddings, in the gRPC process, so that the engine only ever sees plain finite numbers."""

import hashlib
import io
import pickletools
import re
import warnings
import zipfile
from collections.abc import Sequence

import torch

from tercet.runtime.errors import InvalidRequest
from tercet_worker.engine.messages import Embeds

MAX_BYTES = 256 << 20
"""Of one request's tensors, as dense float32."""
_MAX_PICKLE_BYTES = 4096
_TENSOR_NAMES = re.compile(
    r"collections OrderedDict|torch (Size|\w+Storage|b?float\w+)|torch\.storage UntypedStorage"
    r"|torch\.serialization _get_layout|torch\._utils _rebuild_(tensor_v[23]|sparse_tensor|parameter)"
)


def _invalid(reason: str) -> InvalidRequest:
    return InvalidRequest(f"prompt_embeds {reason}.", param="prompt_embeds")


def read(payloads: Sequence[bytes], hidden_size: int) -> tuple[Embeds, list[int]]:
    """All the rows end to end, and how many each payload gave."""
    values, counts = bytearray(), []
    for payload in payloads:
        tensor = _read_one(payload, hidden_size, MAX_BYTES - len(values))
        values += tensor.contiguous().numpy().data
        counts.append(len(tensor))
    return Embeds(values, hashlib.sha256(values).digest()), counts


def _check_pickle(program: bytes) -> None:
    """`weights_only` still lets a pickle make things of any size, such as a bytearray. A tensor needs few names."""
    if len(program) > _MAX_PICKLE_BYTES:
        raise ValueError("the pickle is too long")
    for operation, argument, _ in pickletools.genops(program):
        if operation.name == "GLOBAL" and not _TENSOR_NAMES.fullmatch(str(argument)):
            raise ValueError(f"the pickle names {argument}")


def _read_one(payload: bytes, hidden_size: int, max_bytes: int) -> torch.Tensor:
    too_large = _invalid(f"is larger than {MAX_BYTES} bytes when unpacked")
    try:
        with zipfile.ZipFile(io.BytesIO(payload)) as archive:
            if not payload.startswith(b"PK\x03\x04"):  # torch would read it in its older format, which has no bounds
                raise zipfile.BadZipFile
            if sum(entry.file_size for entry in archive.infolist()) > max_bytes:
                raise too_large
            for name in archive.namelist():
                if name.lower().endswith(".pkl"):
                    _check_pickle(archive.read(name))
        with warnings.catch_warnings(action="ignore"), torch.sparse.check_sparse_tensor_invariants():
            tensor = torch.load(io.BytesIO(payload), map_location="cpu", weights_only=True)
    except InvalidRequest:
        raise
    except Exception as error:  # a damaged archive or pickle may raise anything
        raise _invalid("is not a tensor written by torch.save") from error

    if not isinstance(tensor, torch.Tensor) or not tensor.is_floating_point() or tensor.is_nested or tensor.is_meta:
        raise _invalid("must hold one tensor of floating-point numbers")
    if (
        not (tensor.ndim == 2 or (tensor.ndim == 3 and len(tensor) == 1))
        or tensor.shape[-1] != hidden_size
        or not tensor.numel()
    ):
        raise _invalid(f"has the shape {list(tensor.shape)[:8]}, not [tokens, {hidden_size}]")
    if 4 * tensor.numel() > max_bytes:  # a sparse or broadcast tensor can be far larger than its file
        raise too_large
    try:
        dense = tensor.detach().float().to_dense().resolve_neg().reshape(-1, hidden_size)
    except RuntimeError as error:
        raise _invalid("is of a kind that cannot be read") from error
    if not dense.isfinite().all():
        raise _invalid("holds a value that is not finite")
    return dense
