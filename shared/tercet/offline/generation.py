"""`generate` and `chat` as requests. All the prompts are rendered first, so a bad one fails before any is run."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from tercet.offline import inputs, media
from tercet.offline.client import Client, Session, UseTqdm, map_groups, naming, progress_bar
from tercet.offline.outputs import CompletionOutput, Logprob, RequestOutput
from tercet.offline.params import Json, LoRARequest

_CHAT, _COMPLETIONS, _GENERATE = "/v1/chat/completions", "/v1/completions", "/inference/v1/generate"
_RENDERED_AT_ONCE = 256


@dataclass
class Job:
    """One prompt on its way."""

    id: str
    sampling: Json  # may be shared with other jobs
    common: Json  # the fields that every route has at its top level
    seed: int
    lora: LoRARequest | None
    prompt: str | None = None
    path: str = _GENERATE
    body: Json = field(default_factory=dict)  # what says the prompt on that route


def render_prompts(client: Client, jobs: list[Job], prompts: list[Json], tokenization: Json) -> None:
    def options(job: Job) -> Json:
        keep = tokenization.get("truncate_prompt_tokens", job.sampling.get("truncate_prompt_tokens"))
        room = {"max_tokens": job.sampling["max_tokens"]} if keep == -1 else {}
        return tokenization | room | {"truncate_prompt_tokens": keep}

    def route(prompt: Json) -> str:
        """Generate takes only ids."""
        return _CHAT if prompt.get("multi_modal_data") else _COMPLETIONS if "prompt_embeds" in prompt else _GENERATE

    sources: list[Any] = [prompt.get("prompt_token_ids", prompt.get("prompt", "")) for prompt in prompts]
    kinds = [(options(job), route(one), type(source)) for job, one, source in zip(jobs, prompts, sources, strict=True)]

    async def render(session: Session, group: Sequence[int]) -> list[Json]:
        own, path, _ = kinds[group[0]]
        if path == _CHAT:
            return [media.as_chat(prompts[index]) | own for index in group]
        if path == _COMPLETIONS:
            return [{"prompt_embeds": inputs.saved_tensor(prompts[index]["prompt_embeds"])} | own for index in group]
        rendered = await session.ask(f"{_COMPLETIONS}/render", own | {"prompt": [sources[index] for index in group]})
        return [{"token_ids": one["token_ids"]} for one in rendered]

    bodies = map_groups(client, render, kinds, list(map(len, sources)), most_items=_RENDERED_AT_ONCE)
    for job, prompt, body in zip(jobs, prompts, bodies, strict=True):
        job.prompt, job.path = prompt.get("prompt"), route(prompt)
        job.body = body | {"reasoning_ended": "thinking_token_budget" not in job.sampling}  # as in a completion


def render_chats(client: Client, jobs: list[Job], chats: Sequence[Any], options: Json, use_tqdm: UseTqdm) -> None:
    async def render(session: Session, index: int) -> None:
        with naming(index, len(jobs)):
            job, messages = jobs[index], list(map(media.with_image_urls, chats[index]))
        if media.has_media(messages):  # generate takes only ids
            job.path, job.body = _CHAT, options | {"messages": messages}
        else:
            with naming(index, len(jobs)):
                rendered = await session.ask(f"{_CHAT}/render", _chat_sampling(job) | options | {"messages": messages})
                job.prompt = await _detokenize(session, rendered["token_ids"])
            job.body = {name: rendered[name] for name in ("token_ids", "reasoning_ended")}
            job.sampling = job.sampling | {"tool_calls": rendered["sampling_params"].get("tool_calls")}
        bar.update()

    with progress_bar(len(jobs) > _RENDERED_AT_ONCE and use_tqdm, len(jobs), "Rendered prompts") as bar:
        client.map(render, range(len(jobs)), most=32)


def run(client: Client, jobs: list[Job], use_tqdm: UseTqdm) -> list[RequestOutput]:
    started, output_tokens = time.monotonic(), 0

    async def generate(session: Session, index: int) -> RequestOutput:
        nonlocal output_tokens
        with naming(index, len(jobs)):
            result = await complete(session, jobs[index])
        output_tokens += sum(len(one.token_ids) for one in result.outputs)
        bar.set_postfix_str(f"{output_tokens / (time.monotonic() - started):.0f} output tokens/s", refresh=False)
        bar.update()
        return result

    with progress_bar(use_tqdm, len(jobs)) as bar:
        return client.map(generate, range(len(jobs)))


async def complete(session: Session, job: Job) -> RequestOutput:
    reply = await session.ask(job.path, _request(job))
    if job.path == _CHAT:
        await _unparse(session, job, reply)
    return _request_output(job, reply)


def _chat_sampling(job: Job) -> Json:
    return job.sampling | {"logprobs": "logprobs" in job.sampling, "top_logprobs": job.sampling.get("logprobs")}


def _request(job: Job) -> Json:
    own = {"seed": job.seed, "return_tokens_as_token_ids": True}
    if job.path == _GENERATE:
        mode = "text" if job.sampling["detokenize"] else "tokens"
        return job.body | job.common | {"sampling_params": job.sampling | own, "output_mode": mode}
    sampling = _chat_sampling(job) if job.path == _CHAT else job.sampling
    return sampling | job.body | job.common | own | {"return_token_ids": True}


async def _detokenize(session: Session, token_ids: list[int]) -> str:
    return str((await session.ask("/detokenize", {"tokens": token_ids}))["prompt"])


async def _unparse(session: Session, job: Job, reply: Json) -> None:
    """Offline, reasoning and calls stay in the text, as the model wrote them."""
    if job.prompt is None and reply["prompt_token_ids"]:
        job.prompt = await _detokenize(session, reply["prompt_token_ids"])
    for choice in reply["choices"]:
        message, stop = choice["message"], choice["stop_reason"]
        choice["text"], choice["finish_reason"] = message["content"] or "", _finish_reason(choice)
        if message["reasoning"] or message.get("tool_calls"):
            ended_by_model = choice["finish_reason"] == "stop" and stop is None
            choice["text"] = await _detokenize(session, choice["token_ids"][: -1 if ended_by_model else None])
            if isinstance(stop, str):
                kept = stop if job.sampling["include_stop_str_in_output"] else ""
                choice["text"] = choice["text"].rpartition(stop)[0] + kept


def _finish_reason(choice: Json) -> str:
    return "stop" if choice["finish_reason"] == "tool_calls" else str(choice["finish_reason"])


def _request_output(job: Job, reply: Json) -> RequestOutput:
    about_prompt = reply["choices"][0] if job.path == _COMPLETIONS else reply
    scores = about_prompt["prompt_logprobs"]
    return RequestOutput(
        request_id=job.id,
        prompt=job.prompt,
        prompt_token_ids=job.body.get("token_ids", about_prompt["prompt_token_ids"]),
        prompt_logprobs=scores and [one and {int(key): Logprob(**one[key]) for key in one} for one in scores],
        outputs=[_completion_output(job, choice) for choice in reply["choices"]],
        lora_request=job.lora,
        num_cached_tokens=reply["usage"]["prompt_tokens_details"]["cached_tokens"],
    )


def _completion_output(job: Job, choice: Json) -> CompletionOutput:
    logprobs = total = None
    if written := choice["logprobs"]:
        positions = written["content"] if "content" in written else _as_chat_logprobs(written)
        logprobs = list(map(_position, positions))
        total = math.fsum(one["logprob"] for one in positions)
    text = choice["text"] if job.sampling["detokenize"] else ""
    ending = _finish_reason(choice), choice["stop_reason"]
    return CompletionOutput(choice["index"], text, choice["token_ids"], total, logprobs, *ending, job.lora)


def _as_chat_logprobs(written: Json) -> list[Json]:
    positions = []
    for token, top, ranks in zip(written["tokens"], written["top_logprobs"], written["top_ranks"], strict=True):
        entries = {name: {"token": name, "logprob": logprob, "rank": ranks[name]} for name, logprob in top.items()}
        positions.append(entries[token] | {"top_logprobs": list(entries.values())})
    return positions


def _position(chosen: Json) -> dict[int, Logprob]:
    found = {}
    for entry in (chosen, *chosen["top_logprobs"]):
        token_id = entry["token_id"] if "token_id" in entry else int(entry["token"].removeprefix("token_id:"))
        text = bytes(entry["bytes"]).decode(errors="replace") if "bytes" in entry else None
        found[token_id] = Logprob(entry["logprob"], entry["rank"], text)
    return found
