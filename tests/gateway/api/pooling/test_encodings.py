import numpy as np
import pytest
import torch

from tercet_gateway.api.pooling.encodings import to_bytes


@pytest.mark.parametrize(
    ("name", "dtype"),
    [("float16", torch.float16), ("fp8_e4m3", torch.float8_e4m3fn), ("fp8_e5m2", torch.float8_e5m2)],
)
def test_a_value_out_of_range_becomes_the_largest(name, dtype):
    data = to_bytes(np.array([1e9, -1e9, 2], np.float32), name, "native")
    largest = torch.finfo(dtype).max
    assert torch.frombuffer(bytearray(data), dtype=dtype).float().tolist() == [largest, -largest, 2]


@pytest.mark.parametrize(
    ("name", "dtype"),
    [("bfloat16", torch.bfloat16), ("fp8_e4m3", torch.float8_e4m3fn), ("fp8_e5m2", torch.float8_e5m2)],
)
def test_rounding_is_torchs_at_every_tie_and_beside_it(name, dtype):
    ties = np.arange(1 << 17, dtype=np.uint32) << 15
    values = np.concatenate([ties - 1, ties, ties + 1]).view(np.float32)
    values = values[np.abs(values) <= torch.finfo(dtype).max]
    assert to_bytes(values, name, "native") == torch.from_numpy(values).to(dtype).view(torch.uint8).numpy().tobytes()
