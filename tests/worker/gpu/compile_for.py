"""Compiles what the back end would launch, for a card that need not be here. Prints one JSON line for each kernel.

Its arguments are an architecture, such as 90, and then any of: `plain` for the kernels that every model uses;
`operations` for those that only some do; `fp8-cache` for those that use such a cache, with heads of 128, and
`fp8-caches` with every size and latents; `16-bit` or a quantized format, for its products; `formats` for all formats.
"""

import json
import re
import subprocess
import sys
import tempfile
from functools import partial

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

from tercet_worker.kernels.base import AttentionParams, CacheShape, QKNorm, SamplingMetadata
from tercet_worker.kernels.operations.experts import Expert, ExpertActivation, ExpertOperations, Routing
from tercet_worker.kernels.operations.latent import LatentOperations
from tercet_worker.kernels.triton.backend import TritonKernels
from tercet_worker.kernels.triton.linear.tiles import Card
from tercet_worker.kernels.triton.operations import OVERRIDES
from tests.support.batches import make_batch
from tests.worker.gpu.formats import FORMATS, random_weight
from tests.worker.gpu.machine_code import writes_to_busy_operands

# Heads, key and value heads, head size, sinks and head norms of gpt-oss, Phi-3, Qwen3 and Gemma 3.
SHAPES = [(64, 8, 64, True, False), (32, 32, 96, False, False), (32, 8, 128, False, True), (8, 4, 256, False, True)]
SHAPES += [(32, 4, 512, False, True)]  # and Gemma 4's full layers
seen = {}


class Compiling(TritonKernels):
    def __init__(self, architecture, dtype, **options):
        super().__init__(torch.device("cpu"), dtype, card=Card(divmod(architecture, 10), 132), **options)
        self.target = GPUTarget("cuda", architecture, 32)
        self.overlaps = architecture >= 90

    def launch(self, kernel, grid, *arguments, **constants):
        """Specialized by Triton's own rules, so that it is the kernel that would run."""
        backend, named = make_backend(self.target), self.launch_options(kernel) | constants
        bound = create_function_from_signature(kernel.signature, kernel.params, backend)(*arguments, **named)
        options, *specialization = kernel._pack_args(backend, named, *bound)
        absent = [name for name, value in zip(kernel.arg_names, arguments, strict=False) if value is None]
        assert all(specialization[0][name] == "constexpr" for name in absent), "an `int` annotation hides a None"
        if (key := repr((kernel.__name__, specialization, options))) in seen:
            return
        compiled = triton.compile(ASTSource(kernel, *specialization), target=self.target, options=vars(options))
        assert compiled.hash not in seen.values(), "Triton's cache takes two kernels for one"
        seen[key] = compiled.hash
        with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
            cubin.write(compiled.asm["cubin"])
            cubin.flush()
            usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True)
            decodes = constants.get("LAYOUT") and "wgmma" in compiled.asm["ptx"]  # so an operand is in registers
            races = len(writes_to_busy_operands(cubin.name)) if decodes else 0
        registers, spilled = (int(re.search(rf"{name}:(\d+)", usage)[1]) for name in ("REG", "STACK"))
        found = {"shared": compiled.metadata.shared, "spilled": spilled, "registers": registers, "races": races}
        found["warpgroups"] = "wgmma" in compiled.asm["ptx"]
        found["copy_engine"] = "cp.async.bulk.tensor" in compiled.asm["ptx"]
        print(json.dumps({"kernel": kernel.__name__, **found, **constants}, default=str), flush=True)


def launch_attention(kernels, shapes):
    for heads, kv_heads, size, has_sinks, has_norms in shapes:
        [cache] = kernels.new_cache(CacheShape(1, kv_heads, size, 32), 2)
        norms = QKNorm(torch.ones(size), torch.ones(size), 1e-6) if has_norms else None
        scales = torch.ones(2, kv_heads) if kernels.has_fp8_cache else None
        params = AttentionParams(0.1, sinks=torch.zeros(heads) if has_sinks else None, cache_scales=scales)
        for spans in ([([0], 0, 1), ([1], 0, 9)], [([0], 0, 1)] * 256):  # split decode and prefill; unsplit decode
            batch = make_batch(spans, 32)
            qkv = torch.zeros(len(batch.slots), (heads + 2 * kv_heads) * size, dtype=kernels.dtype)
            queries = kernels.rope_and_cache(qkv, torch.zeros(9, size), cache, batch, norms, scales)
            kernels.attention(queries, cache, batch, params)
        if size == 96:
            kernels.attention(queries, cache, batch._replace(num_decodes=0), AttentionParams(0.1, causal=False))
            image = batch._replace(num_decodes=0, horizons=batch.positions)
            kernels.attention(queries, cache, image, AttentionParams(0.1, window=1024, sees_ahead=True))
        if size == 64:  # as Whisper's heads are
            kernels.attention(queries, cache, batch, AttentionParams(0.1, first_key=1500))
            kernels.attention(queries, cache, batch, AttentionParams(0.1, num_keys=1500))


def launch_everything(kernels, shapes):
    launch_attention(kernels, shapes)
    x, logits = torch.zeros(2, 4096, dtype=kernels.dtype), torch.zeros(2, 128256)
    kernels.rms_norm(x, torch.ones(4096), 1e-5)
    kernels.rms_norm(x, torch.ones(4096), 1e-5, x)
    for activation in ("silu", "gelu_tanh"):
        kernels.linear(x, kernels.matrix(torch.zeros(2048, 4096), gate=activation))
    kernels.log_softmax(logits)
    kernels.apply_token_bitmask(logits, [0], bytearray(128256 // 8))
    kernels.sample(logits, [SamplingMetadata(1, 0, 0, 1, 0)] * 2)


def launch_methods(kernels, weight, gate=None, inputs=4096):
    """Every method that could be chosen, but torch's own, which are not for a CPU."""
    x = torch.zeros(1, inputs, dtype=kernels.dtype)
    for methods in kernels.products.candidates(weight).values():
        for method in methods:
            if method.tile:
                method.multiply(x, weight, None, gate)


def launch_format(architecture, name):
    make = (lambda *shape: torch.zeros(shape).bfloat16()) if name == "16-bit" else partial(random_weight, name)
    for deterministic in (False, True):
        kernels = Compiling(architecture, torch.bfloat16, deterministic=deterministic)
        launch_methods(kernels, (matrix := kernels.matrix(make(2048, 4096))).weight, "silu" if deterministic else None)
    if name == "16-bit" and architecture == 90:  # an 8B's down projection, whose terms are split
        launch_methods(kernels, torch.empty(4096, 14336, dtype=kernels.dtype), inputs=14336)
    kernels.embed(matrix, make_batch([([0], 0, 1)]))
    operations = kernels.operations(ExpertOperations)
    experts = operations.pack([Expert([make(256, 512)] * 2, make(512, 256))] * 4, 4, ExpertActivation())
    router = operations.router(torch.zeros(4, 512))
    for rows in (1, 17, 64, 300):
        x = torch.zeros(rows, 512, dtype=kernels.dtype)
        operations.experts(x, experts, operations.route(x, router, Routing(2, num_groups=2)))


if __name__ == "__main__":
    architecture, names = int(sys.argv[1]), FORMATS if sys.argv[2:] == ["formats"] else sys.argv[2:]
    for name in names:
        kernels = Compiling(architecture, torch.bfloat16)
        if name == "operations":
            for kind in OVERRIDES:
                kernels.operations(kind).sample_results()
        elif name == "fp8-cache":
            launch_attention(kernels.with_fp8_cache(), SHAPES[2:3])
        elif name == "fp8-caches":
            launch_attention(Compiling(architecture, torch.bfloat16, deterministic=True).with_fp8_cache(), SHAPES)
            launch_attention(Compiling(architecture, torch.float16).with_fp8_cache(), SHAPES[2:4])
            kernels.with_fp8_cache().operations(LatentOperations).sample_results()
        elif name == "plain":
            launch_everything(Compiling(architecture, torch.bfloat16, deterministic=True), SHAPES)
            launch_everything(Compiling(architecture, torch.float16), SHAPES[2:4])
            for columns in (120, 128):  # their kernels differ in one field of a constant, which the cache must notice
                kernels.embed(kernels.matrix(random_weight("int8", 8, columns)), make_batch([([0], 0, 1)]))
        else:
            launch_format(architecture, name)
