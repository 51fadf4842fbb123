"""Computes a step: chunks in, tokens out."""

from array import array
from functools import partial
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from tercet_worker.engine import sampler
from tercet_worker.engine.messages import TokenLogprobs
from tercet_worker.engine.scheduler import Result, SchedulerConfig
from tercet_worker.engine.sequence import Chunk
from tercet_worker.kernels.base import Batch, Forward
from tercet_worker.models.base import CausalModel

_SCORED_ROWS = 64
"""Prompt rows whose logits exist at one time. A whole chunk's could be gigabytes."""


def make_batch(chunks: list[Chunk], block_size: int, hidden_size: int, device: torch.device) -> Batch:
    token_ids, positions, slots, block_ids = array("q"), array("q"), array("q"), array("q")
    row_starts, block_starts = array("q", [0]), array("q", [0])
    embeds = bytearray()
    for sequence, start, end in chunks:
        blocks = sequence.blocks
        token_ids += sequence.token_ids[start:end]
        if sequence.request.embeds and start < sequence.num_prompt:
            _gather_embeds(token_ids, end - start, sequence.request.embeds.values, embeds, 4 * hidden_size)
        for position in range(start, end):
            positions.append(position)
            slots.append(blocks[position // block_size] * block_size + position % block_size)
        block_ids += blocks
        row_starts.append(len(token_ids))
        block_starts.append(len(block_ids))
    parts = (token_ids, positions, slots, row_starts, block_starts, block_ids)
    joined = torch.frombuffer(bytearray().join(parts), dtype=torch.int64).to(device)  # one transfer
    batch = Batch(*joined.split_with_sizes([len(part) for part in parts]))
    if not embeds:
        return batch
    return batch._replace(embeds=torch.frombuffer(embeds, dtype=torch.float32).view(-1, hidden_size).to(device))


def _gather_embeds(token_ids: "array[int]", count: int, source: bytearray, out: bytearray, row_bytes: int) -> None:
    """Copy the rows that the last `count` ids stand for, and renumber those ids to their places in `out`."""
    for index in range(len(token_ids) - count, len(token_ids)):
        if (row := -1 - token_ids[index]) >= 0:
            token_ids[index] = -1 - len(out) // row_bytes
            out += source[row * row_bytes : (row + 1) * row_bytes]


class Runner:
    def __init__(self, model: CausalModel, config: SchedulerConfig, *, eager: bool = False) -> None:
        self._model, self._kernels, self._block_size = model, model.kernels, config.block_size
        cache = self._kernels.new_cache(model.cache_shape(config.block_size), config.num_blocks)
        forward: Forward = partial(model, cache=cache)
        self._forward = forward if eager else self._kernels.capture(forward, config.max_num_batched_tokens)

    @torch.inference_mode()
    def run(self, chunks: list[Chunk]) -> list[Result]:
        """Writes to the cache and changes nothing else, so a step can be run again."""
        hidden = self._forward(make_batch(chunks, self._block_size, self._model.hidden_size, self._kernels.device))
        row_starts = list(accumulate((chunk.end - chunk.start for chunk in chunks), initial=0))
        results = [Result()] * len(chunks)

        if sampled := [index for index, chunk in enumerate(chunks) if chunk.samples]:
            last = (
                hidden if len(sampled) == row_starts[-1] else hidden[[row_starts[index + 1] - 1 for index in sampled]]
            )
            found = sampler.sample(
                self._kernels, self._model.logits(last), [chunks[index].sequence for index in sampled]
            )
            for index, result in zip(sampled, found, strict=True):
                results[index] = result

        for index, (first, end) in enumerate(pairwise(row_starts)):
            if chunks[index].sequence.unscored:
                scores = self._score_prompt(chunks[index], hidden[first:end])
                results[index] = results[index]._replace(prompt_logprobs=scores)
        return results

    def _score_prompt(self, chunk: Chunk, hidden: Tensor) -> tuple[TokenLogprobs, ...]:
        sequence, scores = chunk.sequence, list[TokenLogprobs]()
        count, stop = sequence.request.sampling.prompt_logprobs, min(sequence.unscored.stop, chunk.end)
        for start in range(sequence.unscored.start, stop, _SCORED_ROWS):
            end = min(start + _SCORED_ROWS, stop)
            logprobs = self._kernels.log_softmax(self._model.logits(hidden[start - chunk.start : end - chunk.start]))
            following = sequence.token_ids[start + 1 : end + 1]
            scores += (sampler.report(row, token, count) for row, token in zip(logprobs, following, strict=True))
        return tuple(scores)
