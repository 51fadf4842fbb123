"""A request's prompts as render takes them. Bulky parts of messages travel apart, and are referred to by number."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import orjson

from tercet.model.media import AUDIO, IMAGE, VIDEO
from tercet.model.prompts import prefix_errors_with_index
from tercet.runtime.errors import InvalidRequest
from tercet.v1 import render_pb2 as pb
from tercet_gateway.fleet.model import Model
from tercet_gateway.protocol.messages import MEDIA_KINDS
from tercet_gateway.protocol.request import Conversation, PromptSource, PromptSuffix
from tercet_gateway.serving import sampling

_LEFT_OUT = {
    IMAGE: "[An image was left out here, since this model reads only text.]",
    VIDEO: "[A video was left out here, since this model takes none.]",
    AUDIO: "[A recording was left out here, since this model takes none.]",
}


class Inputs:
    def __init__(self, model: Model, embed_rows: Sequence[int] = ()) -> None:
        """`embed_rows` has the number of rows in each of the request's tensors, which only a worker can tell."""
        self._model = model
        self._spans = (range(*ends) for ends in pairwise(accumulate(embed_rows, initial=0)))
        self._has_embeds = bool(embed_rows)
        self._media: dict[tuple[str, str, bool], int] = {}  # by the fields of a `MediaSource`

    def request(
        self, sources: Sequence[PromptSource], prefix: Conversation | None = None, **rest: Any
    ) -> pb.EncodeRequest:
        inputs = []
        for index, source in enumerate(sources):
            field = "messages" if isinstance(source, Conversation) else "prompt"
            with prefix_errors_with_index(field, index, len(sources)):
                inputs.append(self._input(source))
        opening_json = self._messages(prefix) if prefix else b""
        if self._media and self._has_embeds:
            raise InvalidRequest("A request may hold media or prompt_embeds, but not both.", param="messages")
        media = [pb.MediaSource(kind=kind, url=url, low_detail=low) for kind, url, low in self._media]
        return pb.EncodeRequest(inputs=inputs, opening_json=opening_json, media=media, **rest)

    def _input(self, source: PromptSource) -> pb.Input:
        if isinstance(source, str):
            return pb.Input(text=source)
        if isinstance(source, Conversation):
            return pb.Input(messages_json=self._messages(source))
        if isinstance(source, PromptSuffix):
            return pb.Input(ending=source.text)
        if isinstance(source, pb.Prompt):
            return pb.Input(tokens=source)
        if isinstance(source, bytes):
            return pb.Input(tokens=pb.Prompt(token_ids=[-1 - row for row in self._next_rows()]))
        sampling.check_token_ids(source, self._model, "prompt", "prompt")
        return pb.Input(tokens=pb.Prompt(token_ids=source))

    def _messages(self, conversation: Conversation) -> bytes:
        return orjson.dumps(
            [
                message | {"content": [self._part(part, message["role"]) for part in content]}
                if isinstance(content := message.get("content"), list)
                else message
                for message in conversation.messages
            ]
        )

    def _part(self, part: dict[str, Any], role: str) -> dict[str, Any]:
        if part["type"] == "prompt_embeds":
            return {"type": "prompt_embeds", "first_row": (rows := self._next_rows()).start, "num_rows": len(rows)}
        if not (kind := MEDIA_KINDS.get(part["type"])):
            return part
        if kind not in self._model.description.media_kinds:
            if role == "tool":  # an agent cannot take a result back, so a refusal would recur in every turn
                return {"type": "text", "text": _LEFT_OUT[kind]}
            noun = kind if kind == AUDIO else f"{kind}s"
            raise InvalidRequest(f"{self._model.name} takes no {noun}, and the messages have some.", param="messages")
        if self._model.text_only:
            message = (
                f"The adapter {self._model.name} changes an encoder, which is not supported, so it takes only text."
            )
            raise InvalidRequest(message, param="messages")
        source = kind, part[part["type"]]["url"], kind == IMAGE and part[part["type"]].get("detail") == "low"
        return {"type": kind, "index": self._media.setdefault(source, len(self._media))}

    def _next_rows(self) -> range:
        if (rows := next(self._spans, None)) is None:
            raise InvalidRequest("prompt_embeds has no token ids, so this route cannot take it.", param="prompt_embeds")
        return rows
