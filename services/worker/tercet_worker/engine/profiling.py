"""Steps of dummy requests. Nothing may be cached while they run, since they write all their keys to block 0."""

from array import array
from collections.abc import Iterator
from dataclasses import replace

import torch

from tercet.model.media_items import MediaRows
from tercet.runtime.errors import StartupError
from tercet_worker.config import LoraWeights, PoolingParams
from tercet_worker.engine.messages import Embeds, Request, SamplingParams
from tercet_worker.engine.model_runner import ModelRunner, ModelRunnerBase
from tercet_worker.engine.scheduler import SchedulerConfig
from tercet_worker.engine.sequence import Chunk, Sequence
from tercet_worker.engine.speculation.head_runner import HeadRunner
from tercet_worker.models.base import CausalModel, Model
from tercet_worker.models.media import MediaInputs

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


def profile_run(runner: ModelRunnerBase, model: Model, config: SchedulerConfig, max_item_rows: int = 0) -> None:
    """The largest steps that the configuration allows, with all that a request can bring. On a GPU they show how much
    memory to leave beside the cache, and they compile every kernel before a request needs it."""
    try:
        if isinstance(runner, ModelRunner) and isinstance(model, CausalModel) and model.media:
            _run_largest_items(runner, model.media, config, max_item_rows or config.context_len)
        for requests in _largest_steps(model, config):
            runner.execute([_dummy_chunk(request, config) for request in requests])
        if isinstance(runner, HeadRunner):
            runner.run_dummy_rows(config.max_running)
    except torch.OutOfMemoryError:
        raise StartupError(
            "The largest step does not fit in the device's free memory; "
            "lower --max-num-batched-tokens, --max-num-seqs or the size of the cache."
        ) from None


def _run_largest_items(runner: ModelRunner, media: MediaInputs, config: SchedulerConfig, max_rows: int) -> None:
    """Each encoder's, and a step with as many of its rows as a step can have."""
    for kind, encoder in media.encoders.items():
        item = encoder.largest_item(kind, max_rows)._replace(digest=kind.encode())
        rows = runner.encoder_cache.rows(Request(0, [], _SAMPLING), item)
        own = MediaRows.of([item._replace(num_rows=len(rows))])
        prompt = [*range(-1, -1 - min(len(rows), config.max_rows - 1, config.context_len - 1), -1), 0]
        runner.execute([_dummy_chunk(Request(0, prompt, _SAMPLING, media=own, adapter=_adapter(config)), config)])


def _largest_steps(model: Model, config: SchedulerConfig) -> Iterator[list[Request]]:
    lengths = _lengths(config)
    if not isinstance(model, CausalModel):
        yield [Request(0, [0] * length, SamplingParams(0), pooling=PoolingParams()) for length in lengths]
        return
    request = Request(0, [0], _SAMPLING, adapter=_adapter(config))
    yield [request] * config.max_running  # attention has another kernel for many decodes
    scoring = replace(_SAMPLING, prompt_logprobs=_TOP_LOGPROBS)
    yield [replace(request, prompt_token_ids=[0] * length, sampling=scoring) for length in lengths]
    naming, embeds = replace(_SAMPLING, logprob_token_ids=[0]), Embeds(bytearray(4 * model.hidden_size), b"")
    request, token_id = (replace(request, embeds=embeds), -1) if model.takes_embeds else (request, 0)
    yield [replace(request, prompt_token_ids=[token_id] * length, sampling=naming) for length in lengths]


def _adapter(config: SchedulerConfig) -> LoraWeights | None:
    """Every slot is computed for every row, so one adapter costs as much as all."""
    return LoraWeights("dummy", {}) if config.max_loras else None


def _lengths(config: SchedulerConfig) -> list[int]:
    """As many sequences as a step takes, with the rest of its tokens in as few of them as can hold them."""
    lengths, spare = [], config.max_rows - config.max_running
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
