"""How each family of models marks its reasoning. Render builds grammars from this, and the gateway parses by it."""

from collections.abc import Sequence
from typing import NamedTuple

from tercet.model.vocabulary import Vocabulary
from tercet.v1.render_pb2 import REASONING_ENDED, REASONING_OPEN, REASONING_POSSIBLE, Reasoning


class Markers(NamedTuple):
    """Each piece is one token if the vocabulary has a marker of that name, and otherwise plain text."""

    opening: tuple[str, ...]
    closing: str
    after_closing: tuple[str, ...] = ()
    before_answer: tuple[str, ...] = ()
    always: bool = False  # the model reasons from its first token, whether or not it says so


MARKERS = {
    "qwen3": Markers(("<think>",), "</think>"),
    "deepseek_r1": Markers(("<think>",), "</think>", always=True),
    "mistral": Markers(("[THINK]",), "[/THINK]"),
    "openai_gptoss": Markers(
        ("<|channel|>", "analysis", "<|message|>"),
        "<|end|>",
        ("<|start|>", "assistant"),
        ("<|channel|>", "final", "<|message|>"),
    ),
}


def state_after(
    prompt: Sequence[int], parser: str, vocabulary: Vocabulary, *, continues: bool = False
) -> Reasoning.ValueType:
    """Judged by the end of the prompt alone, since earlier turns have reasoning of their own.

    `continues`: the prompt ends inside a message's content, which is the answer unless it is marked otherwise.
    """
    if (markers := MARKERS.get(parser)) is None:
        return REASONING_ENDED
    opening, before_answer = "".join(markers.opening), "".join(markers.before_answer)
    own = {vocabulary.markers.get(piece) for piece in (*markers.opening, markers.closing)}
    start = len(prompt)
    while (
        start and prompt[start - 1] >= 0 and (prompt[start - 1] in own or prompt[start - 1] not in vocabulary.added_ids)
    ):
        start -= 1
    # Where the markers are tokens of their own, other tokens that spell them are only text.
    spelled = markers.closing not in vocabulary.markers
    turn = "".join(
        text if spelled or token in own or text.isalpha() else " "
        for token in prompt[start:]
        for text in [vocabulary.token_text(token)]
    )
    opened, closed = turn.rfind(opening), turn.rfind(before_answer or markers.closing)
    if opened == closed:
        return REASONING_ENDED if continues else REASONING_OPEN if markers.always else REASONING_POSSIBLE
    return REASONING_OPEN if opened > closed else REASONING_ENDED
