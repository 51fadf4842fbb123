"""A request's images once they are cut, and their places in its prompts."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from tercet.runtime.errors import InvalidRequest
from tercet.v1.render_pb2 import PromptLimits
from tercet_render.media.errors import refusal


@dataclass
class Album:
    image_token: str
    image_token_id: int
    tiles: list[bytes] = field(default_factory=list)
    token_ids: list[list[int]] = field(default_factory=list)  # for each image: its rows, and the tokens around them

    def place(self, token_ids: list[int], shown: Sequence[int], limits: PromptLimits) -> list[int]:
        """Put these images, in order, where the template wrote the image token."""
        truncating = limits.HasField("keep_tokens")
        if min(token_ids, default=0) < 0:
            raise refusal("A request cannot have both images and prompt_embeds.")
        if (found := token_ids.count(self.image_token_id)) != len(shown):
            cause = "chat template or truncate_prompt_tokens" if truncating else "chat template"
            raise refusal(f"The messages have {len(shown)} images, but the {cause} leaves places for {found}.")
        if not shown:
            return token_ids
        placed: list[int] = []
        pending, end = iter(shown), 0
        for token_id in token_ids:
            if token_id == self.image_token_id:
                placed += self.token_ids[next(pending)]
                end = len(placed)
            else:
                placed.append(token_id)
        needed = end if limits.keep_start else len(placed) - token_ids.index(self.image_token_id)
        if truncating and needed > limits.keep_tokens:
            message = f"truncate_prompt_tokens would cut into an image; this prompt needs at least {needed}."
            raise InvalidRequest(message, param="truncate_prompt_tokens")
        return placed
