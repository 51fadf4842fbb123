"""A history without its texts and repetitions. A format that shows an outline whole will show its history whole."""

import itertools
from typing import NamedTuple

from tercet.model.media import KINDS
from tercet_render.fitting import call_ids, samples
from tercet_render.messages import INSTRUCTING, REASONING_KEYS, Message, media_part, text_part

_PARTS_IN_A_ROW = 2


class _CallShape(NamedTuple):
    short_id: bool
    typed: bool


class _Shape(NamedTuple):
    role: str
    parts: tuple[str, ...]  # each is "text", "empty" or a kind of media
    calls: tuple[_CallShape, ...]
    answers: tuple[int, int] | None  # how many turns back a result's call is, and its number there
    keys: tuple[str, ...]  # of the optional ones


def _kind(part: Message) -> str:
    return str(part["type"]) if part["type"] in KINDS else "text" if part.get("text", "embeds").strip() else "empty"


def _shape(turn: Message, answers: tuple[int, int] | None) -> _Shape:
    runs = itertools.groupby(map(_kind, turn["content"]))
    calls = turn.get("tool_calls", ())
    return _Shape(
        turn["role"],
        tuple(kind for _, run in runs for kind in itertools.islice(run, _PARTS_IN_A_ROW)),
        tuple(_CallShape(bool(call_ids.SHORT_ID.fullmatch(call["id"])), bool(call.get("type"))) for call in calls),
        answers,
        tuple(key for key in ("name", "reasoning", "tool_call_id") if turn.get(key)),
    )


class Outline:
    """An agent's history repeats a few kinds of step, so its outline soon stops changing as it grows."""

    def __init__(self, turns: list[Message], *, continues: bool) -> None:
        found = call_ids.find_calls(turns)
        answers = {place: (place - at, number) for place, (at, number) in found.items()}
        shapes = [_shape(turn, answers.get(place)) for place, turn in enumerate(turns)]
        if continues:
            shapes[-1] = shapes[-1]._replace(parts=shapes[-1].parts if "text" in shapes[-1].parts else ("text",))

        # A step starts at an assistant's turn, unless an earlier call has yet to get its result.
        last_results = {at: place for place, (at, _) in found.items()}
        starts, waiting_until = [0], 0
        for place, shape in enumerate(shapes):
            if shape.role == "assistant" and place > waiting_until:
                starts.append(place)
            waiting_until = max(waiting_until, last_results.get(place, 0))

        self.places: list[int] = []
        seen: set[object] = set()
        before: tuple[_Shape, ...] = ()
        for start, end in itertools.pairwise([*starts, len(shapes)]):
            step = tuple(shapes[start:end])
            if (before, step) not in seen or end == len(shapes):
                self.places += range(start, end)
            seen.add((before, step))
            before = step
        self.shapes = [shapes[place] for place in self.places]


class Sample:
    """A history with an outline's shape, and a mark for each text, call and result."""

    def __init__(self, outline: Outline) -> None:
        self._owners: list[int] = []  # by each mark's number, its turn's place
        self.turns: list[Message] = []
        for shape in outline.shapes:
            self.turns.append(self._turn(shape))

    @property
    def spare_mark(self) -> int:
        return len(self._owners)

    def find_lost(self, prompt: str) -> int | None:
        """The first turn that the prompt lacks some of, or a late instruction that it has moved."""
        positions = samples.find_marks(prompt)
        if (lost := next((n for n in range(len(self._owners)) if n not in positions), None)) is not None:
            return self._owners[lost]
        latest = -1
        for number, place in enumerate(self._owners):
            if self.turns[place]["role"] not in INSTRUCTING:
                latest = positions[number]
            elif positions[number] < latest:
                return place
        return None

    def _mark(self) -> int:
        self._owners.append(len(self.turns))
        return len(self._owners) - 1

    def _part(self, kind: str) -> Message:
        return media_part(kind) if kind in KINDS else text_part(samples.mark(self._mark()) if kind == "text" else "")

    def _call(self, shape: _CallShape) -> Message:
        call = samples.call(number := self._mark(), "" if shape.short_id else f"call_{number}_of_any_length")
        return call if shape.typed else {key: value for key, value in call.items() if key != "type"}

    def _turn(self, shape: _Shape) -> Message:
        turn: Message = {"role": shape.role, "content": list(map(self._part, shape.parts))}
        if shape.calls:
            turn["tool_calls"] = list(map(self._call, shape.calls))
        if "name" in shape.keys:
            turn["name"] = samples.FUNCTION
        if "reasoning" in shape.keys:
            turn |= dict.fromkeys(REASONING_KEYS, "Let me see.")
        if shape.answers:
            turn["tool_call_id"] = self.turns[-shape.answers[0]]["tool_calls"][shape.answers[1]]["id"]
        elif "tool_call_id" in shape.keys:
            turn["tool_call_id"] = "an_unknown_call"
        return turn
