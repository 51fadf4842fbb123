"""Beam search, as requests for one token and its alternatives. The prefix cache holds what the beams share."""

import asyncio
import heapq
from dataclasses import replace
from typing import Any

from tercet.offline import generation
from tercet.offline.client import Client, Session, UseTqdm, naming, progress_bar
from tercet.offline.outputs import BeamSearchOutput, BeamSearchSequence, Logprob
from tercet.offline.params import BeamSearchParams, SamplingParams


def step_params(params: BeamSearchParams) -> SamplingParams:
    params._check()  # a script may have changed a field
    return SamplingParams(
        max_tokens=1, logprobs=2 * params.beam_width, temperature=params.temperature, detokenize=False
    )


def run(
    client: Client,
    jobs: list[generation.Job],
    params: BeamSearchParams,
    tokenizer: Any,
    context_len: int,
    *,
    use_tqdm: UseTqdm,
    at_once: int | None,
) -> list[BeamSearchOutput]:
    """Each prompt is searched at its own pace, and only so many at once that their beams fill the workers."""
    end_token = tokenizer.eos_token_id

    def merit(beam: BeamSearchSequence) -> float:
        length = len(beam.tokens) - (beam.tokens[-1] == end_token)
        return float(beam.cum_logprob / length**params.length_penalty)

    async def search(session: Session, index: int) -> BeamSearchOutput:
        job = jobs[index]
        prompt = job.body["token_ids"]
        growing, ended = [BeamSearchSequence(prompt, [], job.lora)], list[BeamSearchSequence]()
        for step in range(min(params.max_tokens, context_len - len(prompt))):
            with naming(index, len(jobs)):
                found = await asyncio.gather(*(_alternatives(session, job, beam, step) for beam in growing))
            longer = [_extended(beam, top, token) for beam, top in zip(growing, found, strict=True) for token in top]
            for beam in longer:
                beam.finish_reason = "stop" if beam.tokens[-1] == end_token and not params.ignore_eos else "length"
            ended += [beam for beam in longer if beam.finish_reason == "stop"]
            growing = heapq.nlargest(params.beam_width, (one for one in longer if one.finish_reason != "stop"), merit)
        best = heapq.nlargest(params.beam_width, ended + growing, merit)
        for beam in best:
            beam.text = tokenizer.decode(beam.tokens, skip_special_tokens=params.skip_special_tokens)
        bar.update()
        return BeamSearchOutput(best)

    with progress_bar(use_tqdm, len(jobs)) as bar:
        return client.map(search, range(len(jobs)), at_once or max(1, client.concurrency // params.beam_width))


async def _alternatives(
    session: Session, job: generation.Job, beam: BeamSearchSequence, step: int
) -> dict[int, Logprob]:
    own = replace(job, body=job.body | {"token_ids": beam.tokens}, seed=job.seed ^ step)
    [position] = (await generation.complete(session, own)).outputs[0].logprobs or []
    return position


def _extended(beam: BeamSearchSequence, position: dict[int, Logprob], token: int) -> BeamSearchSequence:
    total = beam.cum_logprob + position[token].logprob
    return BeamSearchSequence([*beam.tokens, token], [*beam.logprobs, position], beam.lora_request, total)
