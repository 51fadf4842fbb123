"""A question as both dialects have it, the checks that they share, and the words that put it to the model."""

import json
import string
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

from pydantic import AfterValidator, BeforeValidator, StrictBool

from tercet.runtime.errors import InvalidRequest

MAX_QUESTIONS = 64
_MAX_FIELDS = 64
_OTHER_LINE_BREAKS = ("\r\n", *"\r\v\f\x85\u2028\u2029")


class QuestionKind(NamedTuple):
    labels: Sequence[str]
    fewest: int
    closing: str


# Few words, because the state is computed once and these once for each question.
CHOICE = QuestionKind(string.ascii_uppercase, 1, "Answer with the letter only.")
YES_OR_NO = QuestionKind(("yes", "no"), 2, "Answer in lowercase: yes or no")
SCORE = QuestionKind(string.digits, 2, "Answer with the digit only.")


class Option(NamedTuple):
    name: str = ""
    description: str = ""


@dataclass(frozen=True)
class Question:
    id: str  # as error messages show it
    kind: QuestionKind
    text: str
    options: Sequence[Option]

    def __post_init__(self) -> None:
        check_option_count(self.id, self.kind, len(self.options))
        if self.kind is SCORE and len({option.name for option in self.options}) < len(self.options):
            raise InvalidRequest(f"Question {self.id} has two levels of the same name.")

    @property
    def labels(self) -> Sequence[str]:
        return self.kind.labels[: len(self.options)]

    def wording(self) -> str:
        """What follows the state."""
        lines = [f"Question: {self.text}"] if self.text else []
        for label, (name, description) in zip(self.labels, self.options, strict=True):
            lines.append(label + (f". {name}" if name else "") + (f": {description}" if description else ""))
        return "\n\n" + "\n".join([*map(_indented, lines), self.kind.closing])


def check_question_count(count: int) -> None:
    if not 1 <= count <= MAX_QUESTIONS:
        raise InvalidRequest(f"questions has {count} entries; a request takes 1 to {MAX_QUESTIONS}.")


def check_option_count(question_id: str, kind: QuestionKind, count: int) -> None:
    if not kind.fewest <= count <= len(kind.labels):
        raise InvalidRequest(
            f"Question {question_id} needs {kind.fewest} to {len(kind.labels)} options, and has {count}."
        )


def few_fields(value: Any) -> Any:
    """Where unknown fields are forbidden, pydantic would report each of a million."""
    if isinstance(value, dict) and len(value) > _MAX_FIELDS:
        raise ValueError("it has unknown fields")
    return value


def _refuse_joint(joint: bool) -> bool:
    if joint:
        raise InvalidRequest("joint needs a diffusion model, and this server runs none.")
    return joint


FEW_FIELDS = BeforeValidator(few_fields)
Joint = Annotated[StrictBool, AfterValidator(_refuse_joint)]


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else as_json(value)


def _indented(line: str) -> str:
    """So that a line break in a caller's text cannot start what looks like another option."""
    for line_break in _OTHER_LINE_BREAKS:
        line = line.replace(line_break, "\n")
    return line.replace("\n", "\n  ")
