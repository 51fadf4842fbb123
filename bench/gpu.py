"""The engine on a GPU, with random weights in the shapes of real models, against the card's own measured limits.

Decode is bound by memory, so its share is of the bandwidth of a large copy. Prefill is bound by arithmetic, so its
share is of the rate of a large matrix product. The peer is transformers' continuous batching, on the same requests.
Each quantized format is timed by itself too, in the matrices of an MLP, against bfloat16 in cuBLAS.
"""

import argparse
import gc
import json
import random
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from tercet.model.config import ModelConfig
from tercet_worker.config import EngineConfig
from tercet_worker.engine.engine import Engine
from tercet_worker.engine.messages import Request, SamplingParams
from tercet_worker.kernels.quantized_weight import Weight
from tercet_worker.kernels.triton.backend import TritonKernels
from tercet_worker.loading.loader import load
from tests.worker.gpu.formats import FORMATS, random_weight

_LLAMA = {"model_type": "llama", "vocab_size": 128256, "num_attention_heads": 32, "num_key_value_heads": 8}
_LLAMA_3: dict[str, Any] = _LLAMA | {"max_position_embeddings": 8192, "rope_theta": 5e5, "rms_norm_eps": 1e-5}
SHAPES = {
    "Llama-3.2-1B": _LLAMA_3
    | {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "tie_word_embeddings": True},
    "Llama-3.1-8B": _LLAMA_3
    | {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "tie_word_embeddings": False},
}
STREAMS, PROMPT, REPLY = (1, 32, 256), 128, 128
LONG_PROMPTS, LONG_PROMPT = 16, 2048
MLP, PART_ROWS, FORMAT_ROWS = ((14336, 4096), (4096, 14336)), 512, (1, 16, 2048)


def seconds(work: Callable[[], object], rounds: int = 1) -> float:
    timings = []
    for _ in range(rounds):
        torch.cuda.synchronize()
        started = time.perf_counter()
        work()
        torch.cuda.synchronize()
        timings.append(time.perf_counter() - started)
    return statistics.median(timings)


def card_limits() -> tuple[float, float]:
    """Bytes a second, read and written together; and operations a second."""
    source, target = torch.randn(2, 1 << 29, dtype=torch.bfloat16, device="cuda")
    a, b = torch.randn(2, 8192, 8192, dtype=torch.bfloat16, device="cuda")
    copy_s = seconds(lambda: [target.copy_(source) for _ in range(20)], 5) / 20
    product_s = seconds(lambda: [a @ b.T for _ in range(20)], 5) / 20
    return 2 * source.nbytes / copy_s, 2 * 8192**3 / product_s


def time_matrices(kernels: TritonKernels, weight: Callable[[int, int], Weight]) -> list[float]:
    """Seconds for each number of rows, in a graph. The matrices are together too large to stay in the card's cache."""
    matrices = [kernels.matrix([weight(PART_ROWS, columns)] * (rows // PART_ROWS)) for rows, columns in 3 * MLP]

    def step(inputs: list[torch.Tensor]) -> torch.Tensor:
        return [kernels.linear(x, matrix) for _ in range(5) for x, matrix in zip(inputs, matrices, strict=True)][-1]

    steps = [
        partial(step, [torch.randn(rows, one.in_features, dtype=kernels.dtype, device="cuda") for one in matrices])
        for rows in FORMAT_ROWS
    ]
    replays = [kernels.graph(one) for one in steps]
    return [seconds(replay, 9) for replay in replays]


def measure_formats(deterministic: bool) -> None:
    card = torch.device("cuda", 0)
    plain = time_matrices(TritonKernels(card, torch.bfloat16), torch.randn)
    print(f"{'Speed against cuBLAS, rows:':28}" + "".join(f"{rows:7}" for rows in FORMAT_ROWS))
    for name in FORMATS:
        free_memory()
        kernels = TritonKernels(card, torch.bfloat16, deterministic=deterministic)
        ours = time_matrices(kernels, partial(random_weight, name))
        ratios = "".join(f"{theirs / own:6.2f}x" for theirs, own in zip(plain, ours, strict=True))
        print(f"  {name:26}{ratios}", flush=True)


def prompts(count: int, length: int) -> list[list[int]]:
    return [random.choices(range(1000, 100000), k=length) for _ in range(count)]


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


def measure_ours(
    config: dict[str, Any], limits: tuple[float, float], deterministic: bool, quantization: str | None
) -> dict[int, float]:
    """Prints its rows, and returns output tokens a second, prefill included, for each number of streams."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        model = ModelConfig.from_folder(Path(folder), runner="generate")
    engine_config = EngineConfig(
        model, kernels="triton", load_format="dummy", deterministic=deterministic, quantization=quantization
    )
    engine = load(engine_config).engine
    if engine.model.kernels.name != "triton":
        raise SystemExit("The triton kernels failed their check.")
    engine.warm_up()
    gc.freeze()
    hidden, layers = config["hidden_size"], config["num_hidden_layers"]
    kv_width = hidden // config["num_attention_heads"] * config["num_key_value_heads"]
    layer_weights = layers * hidden * (2 * hidden + 2 * kv_width + 3 * config["intermediate_size"])
    rates = {}
    for streams in STREAMS:
        steps: list[float] = []
        elapsed = [seconds(partial(serve, engine, prompts(streams, PROMPT), REPLY, steps)) for _ in range(3)]
        step_s, rates[streams] = statistics.median(steps), streams * REPLY / statistics.median(elapsed)
        read = (1 if quantization else 2) * (layer_weights + hidden * config["vocab_size"])
        read += 2 * streams * (PROMPT + REPLY // 2) * 2 * layers * kv_width
        utilization = read / step_s / limits[0]
        print(
            f"  decode, {streams:3} streams: {1000 * step_s:6.2f} ms a step, "
            f"{streams / step_s:7.0f} tokens/s, {utilization:4.0%} of bandwidth"
        )
    elapsed = [seconds(partial(serve, engine, prompts(LONG_PROMPTS, LONG_PROMPT), 1, [])) for _ in range(3)]
    rate = LONG_PROMPTS * LONG_PROMPT / statistics.median(elapsed)
    utilization = rate * 2 * (layer_weights + layers * hidden * LONG_PROMPT) / limits[1]
    print(
        f"  prefill, {LONG_PROMPTS} x {LONG_PROMPT} tokens: {rate:.0f} tokens/s, {utilization:.0%} of the matmul rate"
    )
    gc.unfreeze()
    return rates


def measure_transformers(config: dict[str, Any], ours: dict[int, float], attention: str) -> None:
    import transformers

    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(**config), dtype=torch.bfloat16, attn_implementation=attention
        ).eval()
    # Greedy, which is its cheapest way to choose a token; and no token ends a reply.
    generation = transformers.GenerationConfig(max_new_tokens=REPLY, do_sample=False, eos_token_id=-1, pad_token_id=0)
    batching = transformers.ContinuousBatchingConfig(num_blocks=512, max_batch_tokens=2048, use_cuda_graph=True)
    with model.continuous_batching_context_manager(generation, continuous_batching_config=batching) as manager:

        def serve_peer(batch: list[list[int]]) -> None:
            manager.add_requests(batch, max_new_tokens=REPLY)
            results = [manager.get_result(timeout=120) for _ in batch]
            if any(result is None or len(result.generated_tokens) != REPLY for result in results):
                raise SystemExit("transformers did not finish its replies.")

        for streams, rate in ours.items():
            # The better of two rounds, since the first also captures its graphs.
            theirs = (
                streams * REPLY / min(seconds_on_host(partial(serve_peer, prompts(streams, PROMPT))) for _ in range(2))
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
    parser.add_argument("--deterministic", action="store_true")
    parser.add_argument("--no-int8", action="store_true")
    parser.add_argument("--no-formats", action="store_true")
    parser.add_argument("--no-peer", action="store_true")
    parser.add_argument("--peer-attention", default="sdpa", help="flash_attention_3, say, where it is installed")
    arguments = parser.parse_args()
    limits = card_limits()
    print(f"{torch.cuda.get_device_name()}: {limits[0] / 1e12:.2f} TB/s, {limits[1] / 1e12:.0f} TFLOP/s in bfloat16")
    for name in arguments.only:
        print(name, flush=True)
        free_memory()
        rates = measure_ours(SHAPES[name], limits, arguments.deterministic, None)
        free_memory()
        if not arguments.no_peer:
            measure_transformers(SHAPES[name], rates, arguments.peer_attention)
        if not arguments.no_int8:
            print(f"{name} with --quantization int8", flush=True)
            free_memory()
            measure_ours(SHAPES[name], limits, arguments.deterministic, "int8")
    if not arguments.no_formats:
        measure_formats(arguments.deterministic)


if __name__ == "__main__":
    main()
