"""Steps of dummy requests. Nothing may be cached while they run, since they write all their keys to block 0."""

from array import array
from collections.abc import Iterator
from dataclasses import replace

import torch

from tercet.runtime.errors import StartupError
from tercet_worker.config import LoraWeights, PoolingParams
from tercet_worker.engine.encoder_cache import MAX_CACHED_TILES
from tercet_worker.engine.messages import Embeds, Images, Request, SamplingParams, Tile
from tercet_worker.engine.model_runner import ModelRunnerBase
from tercet_worker.engine.scheduler import SchedulerConfig
from tercet_worker.engine.sequence import Chunk, Sequence
from tercet_worker.engine.speculation.head_runner import HeadRunner
from tercet_worker.models.base import CausalModel, Model

_TOP_LOGPROBS = 20  # the default of --max-logprobs
_SAMPLING = SamplingParams(
    max_tokens=1,
    min_tokens=1,
    temperature=1.0,
    top_p=0.9,
    repetition_penalty=1.1,
    stop_token_ids=frozenset({1}),
    logit_bias={0: 1.0},
    allowed_token_ids=[0, 1],
    logprobs=_TOP_LOGPROBS,
)


def dummy_run(runner: ModelRunnerBase, model: Model, config: SchedulerConfig) -> None:
    """One short prefill, one decode and one mask."""
    length = max(1, min(config.block_size, config.max_num_batched_tokens, config.context_len) - 1)
    request = Request(0, [0] * length, SamplingParams(max_tokens=1, temperature=1.0, logprobs=1))
    prefill = _dummy_chunk(request, config)
    runner.execute([prefill])
    if isinstance(model, CausalModel):
        runner.execute([prefill._replace(start=length - 1)])
    if isinstance(runner, HeadRunner):
        runner.run_dummy_rows(1)
    kernels, width = model.kernels, model.vocab_size
    kernels.apply_token_bitmask(torch.zeros(1, width, device=kernels.device), [0], bytearray(-(-width // 8)))


def profile_run(runner: ModelRunnerBase, model: Model, config: SchedulerConfig) -> None:
    """The largest steps that the configuration allows, with all that a request can bring. On a GPU they show how much
    memory to leave beside the cache, and they compile every kernel before a request needs it."""
    try:
        for requests in _largest_steps(model, config):
            runner.execute([_dummy_chunk(request, config) for request in requests])
        if isinstance(runner, HeadRunner):
            runner.run_dummy_rows(config.max_running)
    except torch.OutOfMemoryError:
        raise StartupError(
            "The largest step does not fit in the device's free memory; "
            "lower --max-num-batched-tokens, --max-num-seqs or the size of the cache."
        ) from None


def _largest_steps(model: Model, config: SchedulerConfig) -> Iterator[list[Request]]:
    lengths = _lengths(config)
    if not isinstance(model, CausalModel):
        yield [Request(0, [0] * length, SamplingParams(0), pooling=PoolingParams()) for length in lengths]
        return
    # Every slot is computed for every row, so one adapter costs as much as all.
    request = Request(0, [0], _SAMPLING, adapter=LoraWeights("dummy", {}) if config.max_loras else None)
    if vision := model.vision:  # first, since encoded tiles stay on the device
        pixels = bytes(3 * vision.tile_size**2)
        for number in range(MAX_CACHED_TILES + 1):
            images = Images({0: Tile(pixels, bytes([number]))}, vision.rows_per_tile)
            yield [replace(request, prompt_token_ids=[-1], images=images)]
    yield [request] * config.max_running  # attention has another kernel for many decodes
    scoring = replace(_SAMPLING, prompt_logprobs=_TOP_LOGPROBS)
    yield [replace(request, prompt_token_ids=[0] * length, sampling=scoring) for length in lengths]
    naming, embeds = replace(_SAMPLING, logprob_token_ids=[0]), Embeds(bytearray(4 * model.hidden_size), b"")
    request, token_id = (replace(request, embeds=embeds), -1) if model.takes_embeds else (request, 0)
    yield [replace(request, prompt_token_ids=[token_id] * length, sampling=naming) for length in lengths]


def _lengths(config: SchedulerConfig) -> list[int]:
    """As many sequences as a step takes, with the rest of its tokens in as few of them as can hold them."""
    lengths, spare = [], config.max_num_batched_tokens - config.max_running
    for _ in range(config.max_running):
        lengths.append(min(1 + spare, config.context_len))
        spare -= lengths[-1] - 1
    return sorted(lengths)


def _dummy_chunk(request: Request, config: SchedulerConfig) -> Chunk:
    """It keeps no state, since that would lie over its keys."""
    sequence = Sequence(request)
    blocks = array("q", [0] * -(-sequence.length // config.block_size))
    sequence.block_table.block_ids = [blocks] * len(config.cache_groups)
    return Chunk(sequence, 0, sequence.length, samples=request.pooling is None)
