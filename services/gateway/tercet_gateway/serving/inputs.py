"""A request's prompts as render takes them. Bulky parts of messages travel apart, and are referred to by number."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import orjson

from tercet.model.prompts import prefix_errors_with_index
from tercet.runtime.errors import InvalidRequest
from tercet.v1 import render_pb2 as pb
from tercet_gateway.fleet.model import Model
from tercet_gateway.protocol.request import Conversation, PromptSource, PromptSuffix
from tercet_gateway.serving import sampling

_NO_IMAGES = "[An image was left out here, since this model reads only text.]"


class Inputs:
    def __init__(self, model: Model, embed_rows: Sequence[int] = ()) -> None:
        """`embed_rows` has the number of rows in each of the request's tensors, which only a worker can tell."""
        self._model = model
        self._spans = (range(*ends) for ends in pairwise(accumulate(embed_rows, initial=0)))
        self._has_embeds = bool(embed_rows)
        self._images: dict[tuple[str, bool], int] = {}  # by URL, and whether in low detail

    def request(
        self, sources: Sequence[PromptSource], prefix: Conversation | None = None, **rest: Any
    ) -> pb.EncodeRequest:
        inputs = []
        for index, source in enumerate(sources):
            field = "messages" if isinstance(source, Conversation) else "prompt"
            with prefix_errors_with_index(field, index, len(sources)):
                inputs.append(self._input(source))
        opening_json = self._messages(prefix) if prefix else b""
        if self._images and self._has_embeds:
            raise InvalidRequest("A request may hold images or prompt_embeds, but not both.", param="messages")
        return pb.EncodeRequest(
            inputs=inputs,
            opening_json=opening_json,
            images=[url for url, _ in self._images],
            low_detail_images=[index for (_, low), index in self._images.items() if low],
            **rest,
        )

    def _input(self, source: PromptSource) -> pb.Input:
        if isinstance(source, str):
            return pb.Input(text=source)
        if isinstance(source, Conversation):
            return pb.Input(messages_json=self._messages(source))
        if isinstance(source, PromptSuffix):
            return pb.Input(ending=source.text)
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
        if part["type"] == "image_url":
            if not self._model.description.HasField("image_token_id"):
                if role == "tool":  # an agent cannot take a result back, so a refusal would recur in every turn
                    return {"type": "text", "text": _NO_IMAGES}
                message = f"{self._model.name} takes no images, and the request's messages have one."
                raise InvalidRequest(message, param="messages")
            image = part["image_url"]["url"], part["image_url"].get("detail") == "low"
            return {"type": "image", "index": self._images.setdefault(image, len(self._images))}
        return part

    def _next_rows(self) -> range:
        if (rows := next(self._spans, None)) is None:
            raise InvalidRequest("prompt_embeds has no token ids, so this route cannot take it.", param="prompt_embeds")
        return rows


def public_token_ids(prompt: pb.Prompt, model: Model) -> list[int]:
    """As the model's own processor would give them, with one token for every row of an image."""
    return [model.description.image_token_id if token_id < 0 else token_id for token_id in prompt.token_ids]
