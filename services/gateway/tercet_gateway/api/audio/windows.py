"""One window of a recording as a generation. It is admitted, routed and failed over on its own."""

import asyncio
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from tercet.runtime.errors import TryLater
from tercet.v1.model_pb2 import TASK_TRANSCRIBE
from tercet.v1.render_pb2 import Prompt, SplitRecordingResponse
from tercet_gateway.api.audio.request import TranscriptionRequest
from tercet_gateway.fleet.model import Model
from tercet_gateway.output.choice import Delta
from tercet_gateway.protocol.request import GenerationRequest, NamedValue
from tercet_gateway.protocol.sampling_params import SamplingParams
from tercet_gateway.serving.generation import Generation, Usage
from tercet_gateway.serving.pipeline import Pipeline

_PATIENCE_S, _LEAST_PAUSE_S = 300, 0.25


@dataclass(frozen=True)
class WindowRunner:
    """With `waits` the recording is under way, so a full queue or a tenant's limit delays it and does not end it."""

    pipeline: Pipeline
    model: Model
    body: TranscriptionRequest
    reply_id: str
    priority: int
    task: str
    usage: Usage = field(default_factory=Usage)  # of all that has run, as it is billed

    async def listen(self, window: SplitRecordingResponse, *, waits: bool) -> tuple[str, float]:
        """Its language, and the probability that nobody speaks. The prefix cache keeps the window for `transcribe`."""
        speech, deltas = self.model.description.speech, list[Delta]()
        codes = {token_id: code for code, token_id in speech.language_token_ids.items()}
        params = SamplingParams(
            model=self.body.model,
            cache_salt=self.body.cache_salt,
            temperature=0,
            allowed_token_ids=list(codes) or None,
            logprob_token_ids=[speech.no_speech_token_id],
        )
        request = self._request(window, [speech.start_token_id], params, max_tokens=1)
        await self._run(
            replace(request, logprobs=NamedValue(0, "logprobs"), model_defaults=False), deltas.append, waits
        )
        [position] = deltas[0].logprobs
        no_speech = math.exp(position.logprobs[-1]) if speech.HasField("no_speech_token_id") else 0.0
        return codes.get(position.token_ids[0], speech.default_language), no_speech

    async def transcribe(
        self, window: SplitRecordingResponse, language: str, receive: Callable[[Delta], None], *, waits: bool
    ) -> None:
        speech, body = self.model.description.speech, self.body
        tokens = [*window.earlier_token_ids, speech.start_token_id]
        if speech.task_token_ids:
            tokens += speech.language_token_ids[language], speech.task_token_ids[self.task]
        if not body.is_timed:
            tokens.append(speech.timestamps.no_timestamps_token_id)
        # With a stated limit its tenant's tokens are reserved at once, so none can run out in the middle of it.
        most = min(self.model.context_len - window.item.num_rows - len(tokens), body.max_completion_tokens or math.inf)
        request = replace(
            self._request(window, tokens, body.sampling_params(), max(1, int(most))),
            logprobs=NamedValue(0, "logprobs") if body.include or body.response_format == "verbose_json" else None,
            timestamps=speech.timestamps if body.is_timed else None,
            banned_first_token_ids=speech.banned_first_token_ids,
        )
        await self._run(request, receive, waits)

    def _request(
        self, window: SplitRecordingResponse, tokens: list[int], params: SamplingParams, max_tokens: int
    ) -> GenerationRequest:
        return GenerationRequest(
            id=self.reply_id,
            prompts=[Prompt(token_ids=[*range(-1, -1 - window.item.num_rows, -1), *tokens])],
            params=params,
            priority=self.priority,
            max_tokens=NamedValue(max_tokens, "max_completion_tokens"),
            task=TASK_TRANSCRIBE,
            media=[window.item],
        )

    async def _run(self, request: GenerationRequest, receive: Callable[[Delta], None], waits: bool) -> None:
        admission, loop = self.pipeline.admission, asyncio.get_running_loop()
        deadline = loop.time() + _PATIENCE_S
        while True:
            generation: Generation | None = None
            try:
                # Its times are measured from its own start, unless it is the one that the caller waits for first.
                with self.pipeline.fork(admission.later_part() if waits else admission) as own:
                    generation = await own.generate(await own.plan(request))
                    async for deltas in generation.deltas():
                        for delta in deltas:
                            receive(delta)
                self.usage.prompt_tokens += generation.usage.prompt_tokens
                self.usage.completion_tokens += generation.usage.completion_tokens
                return
            except TryLater as refusal:
                if generation or not waits or loop.time() + refusal.retry_after_s > deadline:
                    raise
                await asyncio.sleep(max(_LEAST_PAUSE_S, refusal.retry_after_s))
