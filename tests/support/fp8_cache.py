"""Scales for a checkpoint's FP8 cache, and transformers with what it caches rounded through torch's FP8."""

import contextlib
import re
from unittest.mock import patch

import torch

from tercet_worker.kernels.reference import ReferenceKernels
from tests.support.quantized.files import editing

SCHEME = {"type": "float", "num_bits": 8, "strategy": "tensor"}


def reference_kernels():
    return ReferenceKernels(torch.device("cpu"), torch.float32).with_fp8_cache()


def rounded(x, scale):
    return (x / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale


def add_scales(folder):
    """As compressed-tensors names them. Returns each attention module's two. Some make large numbers saturate."""
    generator, scales = torch.Generator().manual_seed(0), {}
    with editing(folder) as (tensors, config):
        config |= {"quant_method": "compressed-tensors", "kv_cache_scheme": SCHEME}
        for name in sorted(tensors):
            if found := re.fullmatch(r"(.*)\.(k_proj|qkv_proj|kv_b_proj|query_key_value)\.weight", name):
                scales[found[1]] = pair = [0.004 + 0.02 * torch.rand((), generator=generator) for _ in range(2)]
                tensors[f"{found[1]}.k_scale"], tensors[f"{found[1]}.v_scale"] = pair
    return scales


def by_layer(scales):
    numbers = {name: re.search(r"layers\.(\d+)", name) for name in scales if "_tower" not in name}
    return {int(found[1]): scales[name] for name, found in numbers.items()}


@contextlib.contextmanager
def rounding(scales, latent=False):
    """`scales` are by the layer's number. A `latent` cache has latents for keys, and rotated keys for values."""
    from transformers import Cache

    update, update_index = Cache.update, Cache.update_compressed_states

    def round_both(cache, keys, values, layer, *arguments, **named):
        pair = [torch.as_tensor(one).float().view(-1, 1, 1) for one in scales.get(layer, (1.0, 1.0))]
        pair = [max(pair)] * 2 if latent else pair
        return update(cache, rounded(keys, pair[0]), rounded(values, pair[1]), layer, *arguments, **named)

    def round_index(cache, keys, *arguments, **named):
        return update_index(cache, rounded(keys, 1.0), *arguments, **named)

    with patch.multiple(Cache, update=round_both, update_compressed_states=round_index):
        yield
