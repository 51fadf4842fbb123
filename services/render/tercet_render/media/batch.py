"""A request's media once they are items, and their places in its prompts."""

from dataclasses import dataclass, field, replace
from itertools import chain
from typing import NamedTuple

from tercet.runtime.errors import InvalidRequest
from tercet.v1.media_pb2 import MediaItem
from tercet.v1.render_pb2 import PromptLimits
from tercet_render.messages import Chat, MediaMarker, media_parts


class Expansion(NamedTuple):
    """What a part of a message becomes."""

    text: str  # with its kind's row token for each row
    rows: range
    num_before: int  # its tokens before the first row
    num_after: int


@dataclass
class MediaBatch:
    markers: dict[str, MediaMarker]  # by kind
    row_token_ids: frozenset[int]
    items: list[MediaItem] = field(default_factory=list)
    expansions: list[Expansion] = field(default_factory=list)  # for each of the request's sources

    def attach(self, chat: Chat) -> Chat:
        return replace(chat, media_markers=self.markers, media_texts=[one.text for one in self.expansions])

    def number_rows(self, token_ids: list[int], chat: Chat, limits: PromptLimits) -> list[int]:
        """Each row token becomes the negative id of its row."""
        if not (own := [self.expansions[part["index"]] for part in media_parts(chat.messages)]):
            return token_ids
        if min(token_ids, default=0) < 0:
            raise InvalidRequest("A request cannot have both media and prompt_embeds.", param="messages")
        places = [place for place, token_id in enumerate(token_ids) if token_id in self.row_token_ids]
        is_whole = len(places) == sum(len(one.rows) for one in own)
        if limits.HasField("keep_tokens"):
            end, start = (places[-1] + 1 + own[-1].num_after, places[0] - own[0].num_before) if is_whole else (0, 0)
            if not is_whole or (end if limits.keep_start else len(token_ids) - start) > limits.keep_tokens:
                message = "truncate_prompt_tokens would cut into an image, a video or a recording; raise it."
                raise InvalidRequest(message, param="truncate_prompt_tokens")
        if not is_whole:
            raise InvalidRequest("The messages' text holds a token that stands for media.", param="messages")
        numbered = token_ids[:]
        for place, row in zip(places, chain.from_iterable(one.rows for one in own), strict=True):
            numbered[place] = -1 - row
        return numbered
