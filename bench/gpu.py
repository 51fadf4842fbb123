"""The engine on a GPU, with random weights in the shapes of real models, against the card's own measured limits.

Decode is bound by memory, so its share is of the bandwidth of a large copy. Prefill is bound by arithmetic, so its
share is of the rate of a large matrix product. The peer is transformers' continuous batching, on the same requests.
Each quantized format is timed by itself too, in the matrices of an MLP, against bfloat16.
"""

import argparse
import gc
import json
import random
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import cache, partial
from itertools import pairwise, repeat
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import torch

from gpu_timing import device, graph_seconds, seconds
from tercet.model.config import ModelConfig
from tercet_worker.config import EngineConfig
from tercet_worker.engine.engine import Engine
from tercet_worker.engine.messages import Request, SamplingParams
from tercet_worker.kernels.quantized_weight import Weight
from tercet_worker.kernels.triton.backend import TritonKernels
from tercet_worker.layers.weights import WeightLoader
from tercet_worker.loading.loader import load
from tercet_worker.loading.weights import DummyWeights
from tests.worker.gpu.formats import FORMATS, random_weight

_LLAMA = {"model_type": "llama", "vocab_size": 128256, "num_attention_heads": 32, "num_key_value_heads": 8}
_LLAMA_3: dict[str, Any] = _LLAMA | {"max_position_embeddings": 8192, "rope_theta": 5e5, "rms_norm_eps": 1e-5}
_LLAMA_1B = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "tie_word_embeddings": True}
_LLAMA_8B = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "tie_word_embeddings": False}
_QWEN_30B: dict[str, Any] = {"model_type": "qwen3_moe", "vocab_size": 151936, "max_position_embeddings": 8192}
_QWEN_30B |= {"hidden_size": 2048, "num_hidden_layers": 48, "num_attention_heads": 32, "num_key_value_heads": 4}
_QWEN_30B |= {"head_dim": 128, "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}


class Shape(NamedTuple):
    config: dict[str, Any]
    fp8: bool = False  # by blocks, with a 16-bit head, as such models are published


class Load(NamedTuple):
    streams: tuple[int, ...] = (1, 32, 256)
    prompt: int = 128
    reply: int = 128
    long_prompts: int = 16
    long_prompt: int = 2048
    rounds: int = 3


class Figures(NamedTuple):
    step_s: dict[int, float]  # by the number of streams, like the next
    request_rates: dict[int, float]  # output tokens a second, prefill included
    bandwidth_share: float  # with the fewest streams
    prefill_rate: float


TINY_LOAD = Load((1, 2), 2, 2, 1, 8, 1)
SHAPES = {
    "Llama-3.2-1B": Shape(_LLAMA_3 | _LLAMA_1B),
    "Llama-3.1-8B": Shape(_LLAMA_3 | _LLAMA_8B),
    "Llama-3.1-8B-FP8": Shape(_LLAMA_3 | _LLAMA_8B, fp8=True),
    "Qwen3-30B-A3B-FP8": Shape(_QWEN_30B | {"norm_topk_prob": True}, fp8=True),
}
_TINY = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "head_dim": 16}
_TINY |= {"num_attention_heads": 1, "num_key_value_heads": 1, "max_position_embeddings": 32}
_TINY |= {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 16}
TINY_SHAPES = {
    name: shape._replace(config={key: _TINY.get(key, value) for key, value in shape.config.items()})
    for name, shape in SHAPES.items()
}
MLP, PART_ROWS, FORMAT_ROWS = ((14336, 4096), (4096, 14336)), 512, (1, 16, 2048)


def card_limits() -> tuple[float, float]:
    """Bytes a second, read and written together; and operations a second."""
    size = 8192 if device().type == "cuda" else 32
    source, target = torch.randn(2, 8 * size**2, dtype=torch.bfloat16, device=device())
    a, b = torch.randn(2, size, size, dtype=torch.bfloat16, device=device())
    copy_s = seconds(lambda: [target.copy_(source) for _ in range(20)], 5) / 20
    product_s = seconds(lambda: [a @ b.T for _ in range(20)], 5) / 20
    return 2 * source.nbytes / copy_s, 2 * size**3 / product_s


def time_matrices(kernels: TritonKernels, weight: Callable[[int, int], Weight]) -> list[float]:
    """Seconds for each number of rows, in a graph. The matrices are together too large to stay in the card's cache."""
    matrices = [kernels.matrix([weight(PART_ROWS, columns)] * (rows // PART_ROWS)) for rows, columns in 3 * MLP]

    def step(inputs: list[torch.Tensor]) -> torch.Tensor:
        return [kernels.linear(x, matrix) for _ in range(5) for x, matrix in zip(inputs, matrices, strict=True)][-1]

    steps = [
        partial(step, [torch.randn(rows, one.in_features, dtype=kernels.dtype, device="cuda") for one in matrices])
        for rows in FORMAT_ROWS
    ]
    for one in steps:
        one()
    return list(map(graph_seconds, steps))


def measure_formats(*, deterministic: bool) -> None:
    card = torch.device("cuda", 0)
    plain = time_matrices(TritonKernels(card, torch.bfloat16), torch.randn)
    print(f"{'Speed against 16 bits, rows:':28}" + "".join(f"{rows:7}" for rows in FORMAT_ROWS))
    for name in FORMATS:
        free_memory()
        kernels = TritonKernels(card, torch.bfloat16, deterministic=deterministic)
        ours = time_matrices(kernels, partial(random_weight, name))
        ratios = "".join(f"{theirs / own:6.2f}x" for theirs, own in zip(plain, ours, strict=True))
        print(f"  {name:26}{ratios}", flush=True)


def prompts(count: int, length: int, vocabulary: int = 100_000) -> list[list[int]]:
    return [random.choices(range(vocabulary), k=length) for _ in range(count)]


def serve(engine: Engine, batch: list[list[int]], reply: int, step_times: list[float]) -> None:
    for number, prompt in enumerate(batch):
        engine.add(Request(number, prompt, SamplingParams(reply, temperature=1.0, top_k=40, top_p=0.95), seed=number))
    tokens = 0
    while not engine.idle:
        started = time.perf_counter()
        tokens += sum(len(update.token_ids) for update in engine.step())
        step_times.append(time.perf_counter() - started)
    if tokens != len(batch) * reply:
        raise SystemExit(f"The engine made {tokens} tokens, not {len(batch) * reply}.")


@cache
def _fp8_weight(rows: int, columns: int) -> Weight:
    """Every matrix of one shape is a copy of it."""
    part = random_weight("FP8 by block", min(rows, PART_ROWS), columns).map_tensors(lambda one: one.to(device()))
    return part[torch.arange(rows, device=device()) % min(rows, PART_ROWS)]


def _take_fp8(weights: DummyWeights, name: str, rows: int, columns: int) -> Weight:
    return _fp8_weight(rows, columns) if "_proj" in name else weights.take(name, rows, columns)


def load_engine(shape: Shape, *, deterministic: bool) -> Engine:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(shape.config))
        model = ModelConfig.from_folder(Path(folder), runner="generate")
    options: dict[str, Any] = {"kernels": "triton", "load_format": "dummy", "num_gpu_blocks_override": 2400}
    if device().type == "cpu":
        options |= {"dtype": "bfloat16", "max_num_seqs": 2, "max_num_batched_tokens": 8}
    with ExitStack() as patches:
        if shape.fp8:  # a checkpoint's experts come one by one
            patches.enter_context(patch.object(DummyWeights, "take_weight", _take_fp8))
            patches.enter_context(patch.object(WeightLoader, "take_stack", _take_fp8_stack))
        engine = load(EngineConfig(model, deterministic=deterministic, **options)).engine
    if engine.model.kernels.name != "triton":
        raise SystemExit("The triton kernels failed their check.")
    engine.warm_up()
    return engine


def _take_fp8_stack(_: object, name: str, count: int, rows: int, columns: int, transposed: bool) -> Iterator[Weight]:
    return repeat(_fp8_weight(rows, columns), count)


def weights_per_token(config: dict[str, Any]) -> tuple[int, int, int]:
    """Those of the layers' projections, those of the head and any routers, and the width of one token's keys."""
    hidden, layers, heads = config["hidden_size"], config["num_hidden_layers"], config["num_attention_heads"]
    head_size, experts = config.get("head_dim", hidden // heads), config.get("num_experts", 0)
    inner = config["num_experts_per_tok"] * config["moe_intermediate_size"] if experts else config["intermediate_size"]
    kv_width = head_size * config["num_key_value_heads"]
    projections = layers * hidden * (2 * heads * head_size + 2 * kv_width + 3 * inner)
    return projections, hidden * (config["vocab_size"] + layers * experts), kv_width


def measure_ours(
    shape: Shape, load: Load, limits: tuple[float, float], *, deterministic: bool, profile: bool = False
) -> Figures:
    """It prints them too."""
    engine, config = load_engine(shape, deterministic=deterministic), shape.config
    gc.freeze()
    (projections, others, kv_width), layers = weights_per_token(config), config["num_hidden_layers"]

    def median_seconds(count: int, length: int, reply: int, steps: list[float]) -> float:
        batches = (prompts(count, length, config["vocab_size"]) for _ in range(load.rounds))
        return statistics.median(seconds(partial(serve, engine, batch, reply, steps)) for batch in batches)

    step_s, rates, shares, rate = {}, {}, [], 0.0
    for streams in load.streams:
        rates[streams] = streams * load.reply / median_seconds(streams, load.prompt, load.reply, steps := list[float]())
        step_s[streams] = own = statistics.median(steps)
        read = (1 if shape.fp8 else 2) * projections + 2 * others
        read += 2 * streams * (load.prompt + load.reply // 2) * 2 * layers * kv_width
        shares.append(read / own / limits[0])
        # How many experts several streams read depends on their routes.
        share = f", {shares[-1]:4.0%} of bandwidth" * (streams == 1 or "num_experts" not in config)
        print(
            f"  decode, {streams:3} streams: {1000 * own:6.3f} ms a step, {streams / own:7.0f} tokens/s{share}",
            flush=True,
        )
    if count := load.long_prompts:
        rate = count * load.long_prompt / median_seconds(count, load.long_prompt, 1, [])
        query_width = kv_width * config["num_attention_heads"] // config["num_key_value_heads"]
        used = rate * 2 * (projections + layers * query_width * load.long_prompt) / limits[1]
        print(
            f"  prefill, {count} x {load.long_prompt} tokens: {rate:.0f} tokens/s, {used:.0%} of the matmul rate",
            flush=True,
        )
    if profile:
        print_profile(engine, layers)
    gc.unfreeze()
    return Figures(step_s, rates, shares[0], rate)


def print_profile(engine: Engine, layers: int) -> None:
    """One stream's step. Kernels overlap, so each is charged from the end of the one before to its own end."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        serve(engine, prompts(1, Load().prompt), 8, [])
    on_card = [event for event in profiler.events() or () if event.device_type.name == "CUDA"]
    events = sorted(on_card, key=lambda event: event.time_range.end)
    first, last = [index for index, event in enumerate(events) if event.name == "sample"][-3:-1]
    cells = [
        f"{event.name[:20]} {event.time_range.end - before.time_range.end:.1f}"
        for before, event in pairwise(events[first : last + 1])
    ]
    shown = 2 * len(cells) // layers + 10
    print("  microseconds:", ", ".join([*cells[:shown], "...", *cells[-8:]]))


def measure_transformers(config: dict[str, Any], ours: dict[int, float], attention: str) -> None:
    import transformers

    prompt, reply = Load().prompt, Load().reply
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(**config), dtype=torch.bfloat16, attn_implementation=attention
        ).eval()
    # Greedy, which is its cheapest way to choose a token; and no token ends a reply.
    generation = transformers.GenerationConfig(max_new_tokens=reply, do_sample=False, eos_token_id=-1, pad_token_id=0)
    batching = transformers.ContinuousBatchingConfig(num_blocks=512, max_batch_tokens=2048, use_cuda_graph=True)
    with model.continuous_batching_context_manager(generation, continuous_batching_config=batching) as manager:

        def serve_peer(batch: list[list[int]]) -> None:
            manager.add_requests(batch, max_new_tokens=reply)
            results = [manager.get_result(timeout=120) for _ in batch]
            if any(result is None or len(result.generated_tokens) != reply for result in results):
                raise SystemExit("transformers did not finish its replies.")

        for streams, rate in ours.items():
            # The better of two rounds, since the first also captures its graphs.
            theirs = (
                streams * reply / min(seconds_on_host(partial(serve_peer, prompts(streams, prompt))) for _ in range(2))
            )
            print(
                f"  whole requests, {streams:3} streams: {rate:6.0f} tokens/s, "
                f"transformers {theirs:6.0f}, {rate / theirs:.1f}x"
            )


def seconds_on_host(work: Callable[[], object]) -> float:
    """Without waiting for the whole device, which would break a capture in another thread."""
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(SHAPES), default=list(SHAPES))
    parser.add_argument("--profile", action="store_true", help="show where one stream's step goes")
    parser.add_argument("--formats", action="store_true", help="time each quantized format too")
    parser.add_argument("--peer", metavar="ATTENTION", help="time transformers too: sdpa, or flash_attention_3, say")
    arguments = parser.parse_args()
    limits = card_limits()
    print(f"{torch.cuda.get_device_name()}: {limits[0] / 1e12:.2f} TB/s, {limits[1] / 1e12:.0f} TFLOP/s in bfloat16")
    for name in arguments.only:
        for deterministic in (False, True):
            print(name + ", deterministic" * deterministic, flush=True)
            free_memory()
            ours = measure_ours(SHAPES[name], Load(), limits, deterministic=deterministic, profile=arguments.profile)
        if arguments.peer and not SHAPES[name].fp8:
            free_memory()
            measure_transformers(SHAPES[name].config, ours.request_rates, arguments.peer)
    if arguments.formats:
        measure_formats(deterministic=True)


if __name__ == "__main__":
    main()
