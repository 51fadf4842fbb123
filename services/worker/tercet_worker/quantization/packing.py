"""Codes that are stored several to a word."""

import torch
from torch import Tensor
from torch.nn import functional

from tercet_worker.kernels.quantized_weight import Groups, rows_at_once


def num_words(count: int, bits: int) -> int:
    """Of 32 bits."""
    return -(-count * bits // 32)


def unpack(words: Tensor, bits: int, count: int) -> Tensor:
    """uint8 `[rows, count]`, from rows that are each one stream of bits, lowest first."""
    packed = words.reshape(-1).view(torch.uint8).view(len(words), -1)
    if bits == 8:
        return packed[:, :count]
    codes, height = packed.new_empty(len(packed), count), rows_at_once(count, packed.device)
    for rows, out in zip(packed.split(height), codes.split(height), strict=True):
        out.copy_((_nibbles(rows) if bits == 4 else _fields(rows, bits))[:, :count])
    return codes


def _nibbles(packed: Tensor) -> Tensor:
    pairs = packed.to(torch.int16)
    return pairs.bitwise_or_(pairs << 4).bitwise_and_(0x0F0F).view(torch.uint8)


def _fields(packed: Tensor, bits: int) -> Tensor:
    """Every `bits` bytes hold eight codes, and a code may lie across two bytes."""
    octets = functional.pad(packed, (0, -packed.shape[1] % bits)).unflatten(1, (-1, bits))
    codes = []
    for byte, shift in (divmod(place * bits, 8) for place in range(8)):
        code = octets[..., byte] >> shift
        codes.append(code | octets[..., byte + 1] << (8 - shift) if shift + bits > 8 else code)
    return torch.stack(codes, dim=2).flatten(1).bitwise_and_((1 << bits) - 1)


def zero_point(groups: Groups) -> int | Groups:
    """Formats store one for each group even where all are the same. A single number takes no memory and no time."""
    first = int(groups.values[0, 0])
    return first if (groups.values == first).all() else Groups(groups.values.contiguous(), groups.size)
