"""A generation as a response object, and as the events that build one."""

import time
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator

import orjson
import pydantic_core

from tercet_gateway.api.openai.logprobs import LogprobWriter
from tercet_gateway.api.openai.responses.request import ResponsesRequest
from tercet_gateway.api.openai.responses.tools import CUSTOM_ARGUMENT
from tercet_gateway.api.writer import BlockWriter, named_events
from tercet_gateway.output.blocks import Block, BlockDelta, BlockEvent, BlockStart
from tercet_gateway.protocol.error_bodies import ErrorInfo
from tercet_gateway.protocol.schema import Json
from tercet_gateway.serving.generation import Generation

_STATUSES = {"open": "in_progress", "whole": "completed", "cut": "incomplete", "malformed": "incomplete"}
_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
_STREAMED_AS = {"reasoning": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}


class ResponseWriter(BlockWriter):
    def __init__(
        self, body: ResponsesRequest, generation: Generation, stem: str = "", stored: Json | None = None
    ) -> None:
        """`stored` has the fields of a response that is stored already. With them, events depend only on the tokens."""
        super().__init__(generation, stem)
        self.save: Callable[[Json], Awaitable[Json]] | None = None  # stores the finished response, and amends it
        self.next_number = 0
        self._saved: Json | None = None
        sampling = self.plan.common.sampling
        used: Json = {"model": self.plan.model.name, "temperature": sampling.temperature}
        used |= {"top_p": sampling.top_p} if sampling.HasField("top_p") else {}
        self._echo, self._callees = _echo(body, self.request.id) | used | (stored or {}), body.callees()
        self._logprob_writer = LogprobWriter(self.plan.decoding.vocabulary, tokens_as_ids=False)
        # By block, for the closing events.
        self._logprobs: defaultdict[int, list[orjson.Fragment]] = defaultdict(list)

    def opening(self) -> bytes:
        response = self.response("in_progress")
        return self.encode({"type": f"response.{name}", "response": response} for name in ("created", "in_progress"))

    def ping(self) -> bytes:
        """Codex counts only events as signs of life, and not comments."""
        return self.encode([{"type": "response.in_progress", "response": self.response("in_progress")}])

    def block_events(self, change: BlockEvent) -> Iterator[Json]:
        block = change.block
        location: Json = {"item_id": self.block_id(_ID_PREFIXES[block.kind], block), "output_index": block.index}
        location |= {} if block.kind == "call" else {"content_index": 0}
        name = f"response.{_STREAMED_AS[block.kind]}"
        if block.kind == "call" and self._item_type(block) != "function_call":
            yield from self._converted_call_events(change, location)
        elif isinstance(change, BlockDelta):
            scored = self._logprob_writer.chat(change.logprobs)["content"]
            self._logprobs[block.index] += scored
            yield {"type": f"{name}.delta", **location, "delta": change.text, **_if_text(block, logprobs=scored)}
        elif isinstance(change, BlockStart):
            item: Json = self._item(block) | ({} if block.kind == "call" else {"content": []})
            yield {"type": "response.output_item.added", "output_index": block.index, "item": item}
            if block.kind != "call":
                yield {"type": "response.content_part.added", **location, "part": self._part(block)}
        else:
            if block.kind == "call":
                call = {"name": self._naming(block)["name"], "arguments": block.text}
                yield {"type": f"{name}.done", **location, **call}
            else:
                scores = _if_text(block, logprobs=self._logprobs[block.index])
                yield {"type": f"{name}.done", **location, "text": block.text, **scores}
                yield {"type": "response.content_part.done", **location, "part": self._part(block)}
            yield {"type": "response.output_item.done", "output_index": block.index, "item": self._item(block)}

    def closing(self) -> bytes:
        response = self.final_body()
        return self.encode([{"type": f"response.{response['status']}", "response": response}])

    def failure(self, error: ErrorInfo) -> bytes:
        return self.encode(_failure_events(error, self.response("failed")))

    async def finish(self) -> None:
        if self.save:
            self._saved = await self.save(self.final_body())

    def final_body(self) -> Json:
        if self._saved:
            return self._saved
        is_cut = self.blocks.finish_reason == "length"
        return self.response("incomplete" if is_cut else "completed") | {
            "completed_at": None if is_cut else int(time.time()),
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "usage": self.generation.usage.for_responses(),
        }

    def encode(self, events: Iterable[Json]) -> bytes:
        return super().encode(map(self._numbered, events))

    def _numbered(self, event: Json) -> Json:
        self.next_number += 1
        return event | {"sequence_number": self.next_number - 1}

    def _converted_call_events(self, change: BlockEvent, location: Json) -> Iterator[Json]:
        """For a call that the model writes as a function's. What it holds is known only once it is whole."""
        if isinstance(change, BlockDelta):
            return
        item, stage = self._item(change.block), "added" if isinstance(change, BlockStart) else "done"
        if stage == "done" and item["type"] == "custom_tool_call":
            yield {"type": "response.custom_tool_call_input.delta", **location, "delta": item["input"]}
            yield {"type": "response.custom_tool_call_input.done", **location, "input": item["input"]}
        yield {"type": f"response.output_item.{stage}", "output_index": change.block.index, "item": item}

    def response(self, status: str) -> Json:
        output = [self._item(block) for block in self.blocks.all]
        return {**self._echo, **self.fingerprint(), "status": status, "output": output}

    def _item(self, block: Block) -> Json:
        item = {"id": self.block_id(_ID_PREFIXES[block.kind], block), "status": _STATUSES[block.state]}
        if block.kind == "call":
            call = {"type": self._item_type(block), **item, "call_id": self.block_id("call", block)}
            return call | self._naming(block) | _payload(call["type"], block)
        if block.kind == "reasoning":
            return {"type": "reasoning", **item, "summary": [], "content": [self._part(block)]}
        return {"type": "message", **item, "role": "assistant", "content": [self._part(block)]}

    def _item_type(self, call: Block) -> str:
        return callee.item_type if (callee := self._callees.get(call.name)) else "function_call"

    def _naming(self, call: Block) -> Json:
        return callee.naming if (callee := self._callees.get(call.name)) else {"name": call.name}

    def _part(self, block: Block) -> Json:
        more = _if_text(block, annotations=[], logprobs=self._logprobs[block.index])
        return {"type": _STREAMED_AS[block.kind], "text": block.text, **more}


def _if_text(block: Block, **fields: object) -> Json:
    return fields if block.kind == "text" else {}


def _payload(item_type: str, call: Block) -> Json:
    if item_type == "function_call":
        return {"arguments": call.text}
    is_whole = call.state == "whole"
    if item_type == "tool_search_call":  # an event is one line, and JSON has line breaks only between its values
        return {"arguments": orjson.Fragment(call.text.replace("\n", " ").replace("\r", " ")) if is_whole else {}}
    text = pydantic_core.from_json(call.text).get(CUSTOM_ARGUMENT) if is_whole else ""
    return {"input": text} if isinstance(text, str) else {"input": call.text, "status": "incomplete"}


def _failure_events(error: ErrorInfo, response: Json) -> list[Json]:
    """OpenAI's types have the error's fields at the top, but its clients raise only if they are in `error`."""
    code = error.named_code or ("invalid_prompt" if error.code == 400 else "server_error")
    failure = {"code": code, "message": error.message}
    event = {"type": "error", **failure, "param": error.param, **error.for_responses()}
    return [event, {"type": "response.failed", "response": response | {"status": "failed", "error": failure}}]


def ending_events(response: Json, error: ErrorInfo | None, first_number: int) -> tuple[Json, bytes]:
    """The last state of a background response, and the events that tell it. No event is named for a cancel."""
    name = "completed" if response["status"] == "completed" else "incomplete"
    events: list[Json] = (
        _failure_events(error, response) if error else [{"type": f"response.{name}", "response": response}]
    )
    numbered = (event | {"sequence_number": number} for number, event in enumerate(events, first_number))
    return events[-1]["response"], named_events(numbered)


async def refusal_stream(body: ResponsesRequest, reply_id: str, error: ErrorInfo) -> AsyncIterator[tuple[bytes, bool]]:
    """A stream that fails before it has any output."""
    response = _echo(body, reply_id) | {"status": "in_progress", "output": []}
    events = [{"type": "response.created", "response": response}, *_failure_events(error, response)]
    for number, event in enumerate(events):
        yield named_events([event | {"sequence_number": number}]), event is events[-1]


def _echo(body: ResponsesRequest, reply_id: str) -> Json:
    """A response that has not begun, with what it repeats of its request."""
    choice = body.tool_choice
    plain = ("instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "top_logprobs", "truncation")
    return {
        "id": reply_id,
        "object": "response",
        "created_at": int(time.time()),
        "model": body.model or "",
        **dict.fromkeys(("completed_at", "error", "incomplete_details", "usage")),
        **{name: getattr(body, name) for name in plain},
        "temperature": body.temperature,
        "top_p": 1.0 if body.top_p is None else body.top_p,
        "tools": [tool.model_dump() for tool in body.tools],
        "tool_choice": choice if isinstance(choice, str) else choice.model_dump(),
        "text": body.text.model_dump(by_alias=True, exclude_none=True),
        "reasoning": {"effort": body.effort, "summary": None},
        "store": False,  # until it has been stored
        "background": body.background,
        "previous_response_id": body.previous_response_id or None,
    }
