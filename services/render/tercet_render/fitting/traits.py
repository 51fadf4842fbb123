"""The ways in which a format can garble a history though all of its texts reach the prompt."""

from functools import cached_property

from tercet_render.fitting import samples
from tercet_render.fitting.samples import Render, call, mark, one_call, result, shows, turn
from tercet_render.messages import REASONING_KEYS, Message, text_part


class Traits:
    """Each is found by rendering a sample or two, when a history first depends on it."""

    def __init__(self, render: Render) -> None:
        self._render = render

    @cached_property
    def is_chat(self) -> bool:
        """A format that shows no user's text is meant for something else, and is given histories as they are."""
        openings = ([turn("user", 0)], [turn("system", 1), turn("user", 0)])
        return any(shows(self._render(turns, tools, True), 0) for tools in ([], [samples.tool()]) for turns in openings)

    @cached_property
    def takes_tools(self) -> bool:
        return self._render([turn("user", 0)], [samples.tool()], True) is not None

    @cached_property
    def shows_tools(self) -> bool:
        openings = ([turn("user", 0)], [turn("system", 2), turn("user", 0)])
        return any(shows(self._render(turns, [samples.tool(mark(1))], True), 1) for turns in openings)

    @cached_property
    def shows_calls(self) -> bool:
        return shows(self._prompt(one_call()), 1)

    @cached_property
    def names_calls_by_id(self) -> bool:
        """Some print a call's id in place of its name, and expect the id to hold the name."""
        by_name, by_id = one_call(name=mark(3)), one_call(f"functions.{mark(3)}:0")
        return self.shows_calls and not shows(self._prompt(by_name), 3) and shows(self._prompt(by_id), 3)

    @cached_property
    def tells_results_apart(self) -> bool:
        """Otherwise only a result's place says which call it answers."""
        calls = [call(1), call(2)]
        start = [turn("user", 0), turn("assistant", None, tool_calls=calls)]
        ordered, swapped = (self._prompt([*start, result(3, a), result(4, b)]) for a, b in (calls, calls[::-1]))
        return shows(swapped, 1, 2, 3, 4) and ordered != swapped

    @cached_property
    def prints_missing_name(self) -> bool:
        *start, named = one_call()
        with_name = self._prompt([*start, named | {"name": mark(3)}]) or ""
        without = self._prompt([*start, {key: value for key, value in named.items() if key != "name"}])
        return mark(3) in with_name and any(with_name.replace(mark(3), gap) == without for gap in ("", "None", "null"))

    @cached_property
    def skips_empty_result(self) -> bool:
        *start, answer = one_call()
        return self._prompt([*start, answer | {"content": [text_part("")]}]) == self._prompt(start)

    @cached_property
    def takes_first_turn_for_users(self) -> bool:
        first, second = (self._prompt([turn(role, 0), turn("user", 1)]) for role in ("assistant", "user"))
        return first == second

    @cached_property
    def user_turn_keeps_prefix(self) -> bool:
        """Many templates drop the reasoning that is before the last user's turn, or move the tools to that turn."""
        turns = one_call(**dict.fromkeys(REASONING_KEYS, mark(3)))
        if not shows(before := self._prompt(turns), 2):
            return True
        return (self._prompt([*turns, turn("user", 4)]) or "").startswith(str(before).partition(mark(2))[0])

    def _prompt(self, turns: list[Message]) -> str | None:
        return self._render(turns, [samples.tool()] if self.takes_tools else [], True)
