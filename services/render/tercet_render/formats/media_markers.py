"""Puts what an image, a video or a recording becomes where a template has written its marker."""

import re

from tercet.runtime.errors import InvalidRequest
from tercet_render.messages import Chat, Message, media_parts, text_part


def with_markers_as_text(turns: list[Message], chat: Chat) -> list[Message]:
    """For the kinds of part that the model's template does not know."""
    if not (own := {kind: text_part(marker.whole) for kind, marker in chat.media_markers.items() if marker.as_text}):
        return turns
    return [turn | {"content": [own.get(part["type"], part) for part in turn["content"]]} for turn in turns]


def expand(text: str, chat: Chat) -> str:
    """`text` is masked, so every marker in it is the template's."""
    if not (parts := media_parts(chat.messages)):
        return text
    markers = [chat.media_markers[part["type"]] for part in parts]
    alternatives = (
        f"(?:{re.escape(before)})?({re.escape(marker)})(?:{re.escape(after)})?"
        for marker, before, after in sorted({one[:3] for one in chat.media_markers.values()})
    )
    pattern = re.compile("|".join(alternatives))
    found = [match[match.lastindex or 0] for match in pattern.finditer(text)]
    check_places(found, [marker.text for marker in markers])
    pending = iter(parts)
    return pattern.sub(lambda _: chat.media_texts[next(pending)["index"]], text)


def check_places(found: list[str], expected: list[str]) -> None:
    if found != expected:
        count = "places for others" if len(found) == len(expected) else f"places for {len(found)}"
        message = (
            f"The messages have {len(expected)} images, videos or recordings, but the chat template leaves {count}."
        )
        raise InvalidRequest(message, param="messages")
