"""Where a prompt leaves the model: before its reasoning, inside it, or past it."""

from collections.abc import Sequence

from tercet.model.vocabulary import Vocabulary
from tercet.replies.markup import Alphabet, closing_pieces
from tercet.v1.render_pb2 import REASONING_ENDED, REASONING_OPEN, REASONING_POSSIBLE, Reasoning
from tercet.v1.reply_format_pb2 import ReplyFormat


def state_after(
    prompt: Sequence[int], reply_format: ReplyFormat, vocabulary: Vocabulary, *, continues: bool = False
) -> Reasoning.ValueType:
    """Judged by the end of the prompt alone, since earlier turns have reasoning of their own.

    `continues`: the prompt ends inside a message's content, which is the answer unless it is marked otherwise.
    """
    if not reply_format.HasField("reasoning"):
        return REASONING_ENDED
    reasoning = reply_format.reasoning
    alphabet = Alphabet(ReplyFormat(reasoning=reasoning, content=reply_format.content), vocabulary.markers)
    opening, answer = (alphabet.encode(markup).strip() for markup in (reasoning.opening, reply_format.content.opening))
    closing = next(iter(closing_pieces(alphabet.encode(reasoning.closing))), "")
    own = {
        token: character for token, (_, character) in alphabet.by_id.items() if character in opening + closing + answer
    }

    def is_in_turn(token: int) -> bool:
        """Any other added token, unless it is only whitespace, is taken for the turn's header."""
        return token >= 0 and (
            token in own or token not in vocabulary.added_ids or vocabulary.token_bytes[token].isspace()
        )

    start = len(prompt)
    while start and is_in_turn(prompt[start - 1]):
        start -= 1
    turn = "".join(own.get(token) or vocabulary.token_text(token) for token in prompt[start:])
    opened, closed, answered = (turn.rfind(markup) if markup else -1 for markup in (opening, closing, answer))
    # Where every part has a header, the same closing also ends the turn before this one.
    ended = max(answered, closed if opened >= 0 or not answer else -1)
    if opened == ended:
        return REASONING_ENDED if continues else REASONING_OPEN if reasoning.always else REASONING_POSSIBLE
    return REASONING_OPEN if opened > ended else REASONING_ENDED
