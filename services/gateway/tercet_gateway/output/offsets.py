"""Where each token starts in a text, counted in characters. Tokens that share a character all start at it."""

import codecs
from collections.abc import Container, Iterable
from itertools import accumulate

from tercet.model.vocabulary import Vocabulary
from tercet.v1.render_pb2 import Prompt


class TextOffsets:
    """For a text that is made from its tokens' bytes, and goes on from `start`."""

    def __init__(self, vocabulary: Vocabulary, skipped_ids: Container[int] = (), start: int = 0) -> None:
        self._token_bytes, self._skipped_ids, self._length = vocabulary.token_bytes, skipped_ids, start
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def of(self, token_ids: Iterable[int]) -> list[int]:
        offsets = []
        for token_id in token_ids:
            spelling = b"" if token_id in self._skipped_ids else self._token_bytes[token_id]
            if spelling and spelling[0] & 0xC0 != 0x80:  # it begins a character, so one that is still open is broken
                self._length += len(self._utf8.decode(b"", final=True))
            offsets.append(self._length)
            self._length += len(self._utf8.decode(spelling))
        return offsets


def prompt_offsets(prompt: Prompt, text: str, vocabulary: Vocabulary) -> list[int]:
    """The tokens may spell more than the text, such as a start token and a space. Those parts take no room."""
    spelled = b"".join(vocabulary.token_bytes[token_id] for token_id in prompt.token_ids).decode(errors="replace")
    added = spelled.rfind(text)
    if added < 0 and prompt.offsets:  # the tokenizer changed the text, so only it can tell
        return list(accumulate(prompt.offsets[::2], max))
    offsets = TextOffsets(vocabulary, start=-max(added, 0)).of(prompt.token_ids)
    return [min(max(offset, 0), len(text)) for offset in offsets]
