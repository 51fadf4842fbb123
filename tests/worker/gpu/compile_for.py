"""Compiles what the back end would launch, for a card that need not be here. Prints one JSON line for each kernel."""

import json
import re
import subprocess
import sys
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from tercet_worker.kernels.base import AttentionParams, CacheShape, QKNorm, SamplingMetadata
from tercet_worker.kernels.triton.backend import TritonKernels
from tests.support.batches import make_batch

TYPES = {
    torch.bfloat16: "bf16",
    torch.float16: "fp16",
    torch.float32: "fp32",
    torch.int64: "i64",
    torch.int32: "i32",
    torch.int8: "i8",
    torch.uint8: "u8",
}
# Heads, key and value heads, head size, sinks and head norms of gpt-oss, Phi-3, Qwen3 and Gemma 3.
SHAPES = [(64, 8, 64, True, False), (32, 32, 96, False, False), (32, 8, 128, False, True), (8, 4, 256, False, True)]
seen = set()


class Compiling(TritonKernels):
    def launch(self, kernel, grid, *arguments, **constants):
        options = {name: constants.pop(name) for name in ("num_warps", "num_stages") if name in constants}
        signature, aligned = dict.fromkeys(kernel.arg_names, "constexpr"), {}
        for number, (parameter, value) in enumerate(zip(kernel.params, arguments, strict=False)):
            is_tensor = isinstance(value, torch.Tensor)
            signature[parameter.name] = (
                f"*{TYPES[value.dtype]}" if is_tensor else {int: "i32", float: "fp32"}[type(value)]
            )
            if is_tensor and not parameter.do_not_specialize:
                aligned[(number,)] = [["tt.divisibility", 16]]
        if (key := repr((kernel.__name__, signature, constants, options))) in seen:
            return
        seen.add(key)
        target = GPUTarget("cuda", int(sys.argv[1]), 32)
        compiled = triton.compile(
            ASTSource(kernel, signature, constants, aligned),
            target=target,
            options=options | {"enable_fp_fusion": True},
        )
        with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
            cubin.write(compiled.asm["cubin"])
            cubin.flush()
            usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True)
        registers, spilled = (int(re.search(rf"{name}:(\d+)", usage)[1]) for name in ("REG", "STACK"))
        found = {"shared": compiled.metadata.shared, "spilled": spilled, "registers": registers}
        print(json.dumps({"kernel": kernel.__name__, **found, **constants}), flush=True)


def launch_everything(kernels, shapes):
    kernels._num_sms = 132
    for heads, kv_heads, size, has_sinks, has_norms in shapes:
        [cache] = kernels.new_cache(CacheShape(1, kv_heads, size, 32), 2)
        norms = QKNorm(torch.ones(size), torch.ones(size), 1e-6) if has_norms else None
        for spans in ([([0], 0, 1), ([1], 0, 9)], [([0], 0, 1)] * 256):  # split decode and prefill; unsplit decode
            batch = make_batch(spans, 32)
            qkv = torch.zeros(len(batch.slots), (heads + 2 * kv_heads) * size, dtype=kernels.dtype)
            queries = kernels.rope_and_cache(qkv, torch.zeros(9, size), cache, batch, norms)
            kernels.attention(
                queries, cache, batch, AttentionParams(0.1, sinks=torch.zeros(heads) if has_sinks else None)
            )
        if size == 96:
            kernels.attention(queries, cache, batch._replace(num_decodes=0), AttentionParams(0.1, causal=False))
    x, logits = torch.zeros(2, 4096, dtype=kernels.dtype), torch.zeros(2, 128256)
    kernels.rms_norm(x, torch.ones(4096), 1e-5)
    kernels.rms_norm(x, torch.ones(4096), 1e-5, x)
    for activation in ("silu", "gelu_tanh"):
        kernels.linear(x, kernels.matrix(torch.zeros(2048, 4096), gate=activation))
    kernels.log_softmax(logits)
    kernels.apply_token_bitmask(logits, [0], bytearray(128256 // 8))
    kernels.sample(logits, [SamplingMetadata(1, 0, 0, 1, 0)] * 2)


if __name__ == "__main__":
    for deterministic in (False, True):
        launch_everything(Compiling(torch.device("cpu"), torch.bfloat16, deterministic=deterministic), SHAPES)
    launch_everything(Compiling(torch.device("cpu"), torch.float16), SHAPES[2:3])
