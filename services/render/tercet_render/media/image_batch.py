"""A request's images once they are tiled, and their places in its prompts."""

from dataclasses import dataclass, field

from tercet.runtime.errors import InvalidRequest
from tercet.v1.render_pb2 import PromptLimits
from tercet_render.media.errors import image_error
from tercet_render.messages import Chat, image_indices


@dataclass
class ImageBatch:
    image_token: str
    image_token_id: int
    tiles: list[bytes] = field(default_factory=list)
    token_ids: list[list[int]] = field(default_factory=list)  # for each image: its rows, and the tokens around them

    def insert(self, token_ids: list[int], chat: Chat, limits: PromptLimits) -> list[int]:
        """Put the chat's images, in order, where the template wrote the image token."""
        indices, truncating = image_indices(chat.messages), limits.HasField("keep_tokens")
        if min(token_ids, default=0) < 0:
            raise image_error("A request cannot have both images and prompt_embeds.")
        if (found := token_ids.count(self.image_token_id)) != len(indices):
            cause = "chat template or truncate_prompt_tokens" if truncating else "chat template"
            raise image_error(f"The messages have {len(indices)} images, but the {cause} leaves places for {found}.")
        if not indices:
            return token_ids
        result: list[int] = []
        pending, end = iter(indices), 0
        for token_id in token_ids:
            if token_id == self.image_token_id:
                result += self.token_ids[next(pending)]
                end = len(result)
            else:
                result.append(token_id)
        needed = end if limits.keep_start else len(result) - token_ids.index(self.image_token_id)
        if truncating and needed > limits.keep_tokens:
            message = f"truncate_prompt_tokens would cut into an image; this prompt needs at least {needed}."
            raise InvalidRequest(message, param="truncate_prompt_tokens")
        return result
