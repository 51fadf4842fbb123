"""A generation as a message, and as the events that build one."""

from collections.abc import Iterable, Iterator

import orjson
import pydantic_core

from tercet_gateway.api.anthropic import signatures
from tercet_gateway.api.anthropic.request import MessagesRequest
from tercet_gateway.api.writer import BlockWriter
from tercet_gateway.output.arguments import ArgumentBuffer
from tercet_gateway.output.blocks import Block, BlockDelta, BlockEvent, BlockStart
from tercet_gateway.output.choice import Delta
from tercet_gateway.protocol.error_bodies import ErrorInfo
from tercet_gateway.protocol.schema import Json
from tercet_gateway.serving.generation import Generation, Usage

_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class AnthropicWriter(BlockWriter):
    def __init__(self, body: MessagesRequest, generation: Generation) -> None:
        super().__init__(generation)
        self._max_tokens, self._omits_thinking, self._started = body.max_tokens, body.omits_thinking, False
        # Clients make an object of whatever they have been sent, so they are sent only whole values.
        self._arguments = ArgumentBuffer(whole_values=True)

    def consume(self, deltas: Iterable[Delta]) -> Iterator[Json]:
        if not self._started:
            self._started = True
            usage = self._input_usage() | {"output_tokens": 0}
            message: Json = self._head() | {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
            yield {"type": "message_start", "message": message}
        yield from super().consume(deltas if self._max_tokens else [Delta(0, finish_reason="length")])

    def block_events(self, change: BlockEvent) -> Iterator[Json]:
        block = change.block
        if isinstance(change, BlockDelta):
            # An empty piece shows that a long value, or thinking that is omitted, is still being written.
            text = "" if block.kind == "reasoning" and self._omits_thinking else change.text
            yield _delta(block, self._arguments.feed(text) if block.kind == "call" else text)
        elif isinstance(change, BlockStart):
            self._arguments = ArgumentBuffer(whole_values=True)
            yield {"type": "content_block_start", "index": block.index, "content_block": self._content(block)}
        else:
            if block.kind == "reasoning":
                delta = {"type": "signature_delta", "signature": self._signature(block)}
                yield {"type": "content_block_delta", "index": block.index, "delta": delta}
            elif block.state == "malformed" and (rest := self._arguments.flush()):
                yield _delta(block, rest)
            yield {"type": "content_block_stop", "index": block.index}

    def ping(self) -> bytes:
        return self.encode([{"type": "ping"}])

    def closing(self) -> bytes:
        ending = {"type": "message_delta", "delta": self._ending(), "usage": self._usage(), **self.fingerprint()}
        return self.encode([ending, {"type": "message_stop"}])

    def failure(self, error: ErrorInfo) -> bytes:
        return self.encode([error.for_anthropic()])

    def final_body(self) -> Json:
        content = [self._content(block) for block in self.blocks.all]
        return {**self._head(), "content": content, **self._ending(), "usage": self._usage()}

    def _head(self) -> Json:
        head = {"id": self.request.id, "type": "message", "role": "assistant", "model": self.plan.model.name}
        return head | self.fingerprint()

    def _content(self, block: Block) -> Json:
        if block.kind == "call":
            call = {"id": self.block_id("toolu", block), "name": block.name, "input": tool_input(block)}
            return {"type": "tool_use", **call}
        if block.kind == "reasoning":
            shown = "" if self._omits_thinking else block.text
            return {"type": "thinking", "thinking": shown, "signature": self._signature(block)}
        return {"type": "text", "text": block.text}

    def _signature(self, block: Block) -> str:
        sign = signatures.of_omitted if self._omits_thinking else signatures.of_shown
        return sign(block.text) if block.pieces else ""

    def _ending(self) -> Json:
        if isinstance(stop := self.blocks.stop_reason, str):
            return {"stop_reason": "stop_sequence", "stop_sequence": stop}
        if self.blocks.finish_reason == "length":
            made, plan = self.generation.usage.completion_tokens, self.plan
            is_full = made < self._max_tokens and plan.prompt_tokens + made >= plan.model.context_len
            reason = "model_context_window_exceeded" if is_full else "max_tokens"
        else:
            states = {block.state for block in self.blocks.all if block.kind == "call"}
            reason = "tool_use" if states == {"whole"} else "end_turn"
        return {"stop_reason": reason, "stop_sequence": None}

    def _input_usage(self) -> Json:
        """In this API they add up to the prompt. Every prefix is cached at no cost, so writes are not told apart."""
        usage = self.generation.usage
        return {
            "input_tokens": usage.prompt_tokens - usage.cached_tokens,
            "cache_read_input_tokens": usage.cached_tokens,
        }

    def _usage(self) -> Json:
        usage = self.generation.usage if self._max_tokens else Usage()
        details = {"output_tokens_details": {"thinking_tokens": usage.reasoning_tokens or 0}}
        return self._input_usage() | {"output_tokens": usage.completion_tokens} | details


def _delta(block: Block, text: str) -> Json:
    kind, key = _DELTAS[block.kind]
    return {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, key: text}}


def tool_input(block: Block) -> object:
    """It has to be an object. Of a call that was cut off it holds the values that were finished."""
    text = ArgumentBuffer(whole_values=True).feed(block.text) if block.state == "cut" else block.text
    try:
        parsed = pydantic_core.from_json(text or "{}", allow_inf_nan=False, allow_partial=block.state == "cut")
    except ValueError:
        parsed = None
    if not isinstance(parsed, dict):
        return {"INVALID_JSON": block.text}
    return orjson.Fragment(pydantic_core.to_json(parsed, inf_nan_mode="strings"))  # orjson has no long integers
