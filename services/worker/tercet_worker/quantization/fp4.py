"""FP4 weights, two to a byte: gpt-oss's `mxfp4` experts, and the MXFP4 and NVFP4 inside other formats."""

from collections.abc import Callable

import torch
from torch import Tensor

from tercet.runtime.errors import StartupError
from tercet_worker.kernels.quantized_weight import Groups, QuantizedWeight
from tercet_worker.quantization.base import BY_TENSOR, CHECK_CONFIG, FLOATS, FileTensor, FileTensors, Grid, Packed
from tercet_worker.quantization.packing import unpack

MXFP4_GROUP, NVFP4_GROUP = 32, 16
_MAGNITUDES = 0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0  # by the low three bits; the fourth is the sign
E2M1 = *_MAGNITUDES, *(-magnitude for magnitude in _MAGNITUDES)


class GptOssMxfp4:
    name = "mxfp4"

    def find(self, name: str, files: FileTensors) -> Packed | None:
        """The file has `[experts, out, groups, 16]`, and the model `[experts, in, out]`."""
        if (weight := name.removesuffix("_blocks")) == name:
            return None
        codes = files.claim(name, "U8")
        if len(codes.shape) != 4 or codes.shape[3] != MXFP4_GROUP // 2:
            raise StartupError(f"{name} is {list(codes.shape)}, which is not experts' MXFP4 blocks; {CHECK_CONFIG}.")
        experts, rows, groups, _ = codes.shape
        shape, scales = (experts, rows, groups * MXFP4_GROUP), files.claim(f"{weight}_scales", "U8")
        grid = Grid.fit(scales, shape, (1, MXFP4_GROUP))
        return Packed(weight, shape, lambda: _read(codes, shape[2], grid.scales(scales)), transposed=True)


def find_mxfp4(module: str, codes: FileTensor, files: FileTensors) -> Packed:
    shape, scales = _shape(codes), files.claim(f"{module}.weight_scale", "U8", "F8_E8M0")
    grid = Grid.fit(scales, shape, (1, MXFP4_GROUP))
    return Packed(f"{module}.weight", shape, lambda: _read(codes, shape[1], grid.scales(scales)))


def find_nvfp4(
    module: str, codes: FileTensor, files: FileTensors, tensor_scale: str, to_factor: Callable[[Tensor], Tensor]
) -> Packed:
    """The scales have one of their own, which makers name differently, and multiply or divide by."""
    shape, scales = _shape(codes), files.claim(f"{module}.weight_scale", "F8_E4M3")
    overall = files.claim(f"{module}.{tensor_scale}", *FLOATS)
    grid, whole = Grid.fit(scales, shape, (1, NVFP4_GROUP)), Grid.fit(overall, shape, BY_TENSOR)

    def read() -> QuantizedWeight:
        if not (value := overall.read().float()).isfinite():
            raise StartupError(f"{overall.name} is NaN or infinite; quantize the model again.")
        return _read(codes, shape[1], grid.scales(scales), whole.groups(to_factor(value)))

    return Packed(f"{module}.weight", shape, read)


def _shape(codes: FileTensor) -> tuple[int, int]:
    rows, num_bytes = codes.matrix_shape()
    return rows, 2 * num_bytes


def _read(codes: FileTensor, columns: int, *scales: Groups) -> QuantizedWeight:
    pairs = codes.read().view(torch.uint8).view(-1, columns // 2)
    return QuantizedWeight(unpack(pairs, 4, columns), 4, scales, "table", E2M1)
