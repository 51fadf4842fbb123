"""A generation as a response object, and as the events that build one."""

import itertools
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator

import orjson

from tercet_gateway.api.openai.logprobs import LogprobWriter
from tercet_gateway.api.openai.responses.request import ResponsesRequest
from tercet_gateway.api.openai.responses.tools import namespaced_functions
from tercet_gateway.api.writer import BlockWriter
from tercet_gateway.output.blocks import Block, BlockDelta, BlockEvent, BlockStart
from tercet_gateway.protocol.error_bodies import ErrorInfo
from tercet_gateway.protocol.schema import Json
from tercet_gateway.serving.generation import Generation
from tercet_gateway.serving.planning import Plan

_STATUSES = {"open": "in_progress", "whole": "completed", "cut": "incomplete", "malformed": "incomplete"}
_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
_STREAMED_AS = {"reasoning": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}


class ResponseWriter(BlockWriter):
    def __init__(self, body: ResponsesRequest, generation: Generation) -> None:
        super().__init__(generation)
        head = {"id": self.request.id, "object": "response", "created_at": int(time.time())}
        self._echo, self._namespaced = head | _echo(body, self.plan), namespaced_functions(body.tools)
        self._numbers = itertools.count()
        self._logprob_writer = LogprobWriter(self.plan.decoding.vocabulary, tokens_as_ids=False)
        # By block, for the closing events.
        self._logprobs: defaultdict[int, list[orjson.Fragment]] = defaultdict(list)

    def opening(self) -> bytes:
        response = self._response("in_progress")
        return self.encode({"type": f"response.{name}", "response": response} for name in ("created", "in_progress"))

    def block_events(self, change: BlockEvent) -> Iterator[Json]:
        block = change.block
        location: Json = {"item_id": self.block_id(_ID_PREFIXES[block.kind], block), "output_index": block.index}
        location |= {} if block.kind == "call" else {"content_index": 0}
        name = f"response.{_STREAMED_AS[block.kind]}"
        if isinstance(change, BlockDelta):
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
                call = {"name": self._function(block)["name"], "arguments": block.text}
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
        """OpenAI's types have the error's fields at the top, but its clients raise only if they are in `error`."""
        failure = {"code": "invalid_prompt" if error.code == 400 else "server_error", "message": error.message}
        event = {"type": "error", **failure, "param": error.param, **error.for_responses()}
        return self.encode(
            [event, {"type": "response.failed", "response": self._response("failed") | {"error": failure}}]
        )

    def final_body(self) -> Json:
        is_cut = self.blocks.finish_reason == "length"
        return self._response("incomplete" if is_cut else "completed") | {
            "completed_at": None if is_cut else int(time.time()),
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "usage": self.generation.usage.for_responses(),
        }

    def encode(self, events: Iterable[Json]) -> bytes:
        return super().encode(event | {"sequence_number": next(self._numbers)} for event in events)

    def _response(self, status: str) -> Json:
        unknown = dict.fromkeys(("completed_at", "error", "incomplete_details", "usage"))
        output = [self._item(block) for block in self.blocks.all]
        return {**self._echo, **self.fingerprint(), "status": status, "output": output, **unknown}

    def _item(self, block: Block) -> Json:
        item = {"id": self.block_id(_ID_PREFIXES[block.kind], block), "status": _STATUSES[block.state]}
        if block.kind == "call":
            call = {"call_id": self.block_id("call", block), **self._function(block), "arguments": block.text}
            return {"type": "function_call", **item, **call}
        if block.kind == "reasoning":
            return {"type": "reasoning", **item, "summary": [], "content": [self._part(block)]}
        return {"type": "message", **item, "role": "assistant", "content": [self._part(block)]}

    def _function(self, call: Block) -> Json:
        return self._namespaced.get(call.name, {"name": call.name})

    def _part(self, block: Block) -> Json:
        more = _if_text(block, annotations=[], logprobs=self._logprobs[block.index])
        return {"type": _STREAMED_AS[block.kind], "text": block.text, **more}


def _if_text(block: Block, **fields: object) -> Json:
    return fields if block.kind == "text" else {}


def _echo(body: ResponsesRequest, plan: Plan) -> Json:
    """What a response repeats of its request. The sampling values are those that were used."""
    sampling, choice = plan.common.sampling, body.tool_choice
    plain = ("instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "top_logprobs", "truncation")
    return {
        "model": plan.model.name,
        **{name: getattr(body, name) for name in plain},
        "temperature": sampling.temperature,
        "top_p": sampling.top_p if sampling.HasField("top_p") else 1.0 if body.top_p is None else body.top_p,
        "tools": [tool.model_dump() for tool in body.tools],
        "tool_choice": choice if isinstance(choice, str) else choice.model_dump(),
        "text": body.text.model_dump(by_alias=True, exclude_none=True),
        "reasoning": {"effort": body.reasoning.effort, "summary": None},
        "store": False,
        "background": False,
        "previous_response_id": None,
    }
