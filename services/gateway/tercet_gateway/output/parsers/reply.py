"""Collects what a format makes of one token."""

from tercet_gateway.output.parsers.base import CallDelta, Parsed


class Reply:
    def __init__(self) -> None:
        self.num_calls = 0
        self._reasoning: list[str] = []
        self._content: list[str] = []
        self._arguments: list[str] = []
        self._calls: list[CallDelta] = []
        self.add_reasoning = self._reasoning.append
        self.add_content = self._content.append
        self.add_arguments = self._arguments.append

    def open_call(self, name: str) -> None:
        self._settle_arguments()
        self._calls.append(CallDelta(self.num_calls, name, ""))
        self.num_calls += 1

    def move_to(self, out: Parsed) -> None:
        # CPython extends a string in place only when a local is its sole owner. `out.content +=` would copy it all.
        if self._content:
            text, out.content = out.content, ""
            text += "".join(self._content)
            out.content = text
            self._content.clear()
        if self._reasoning:
            text, out.reasoning = out.reasoning, ""
            text += "".join(self._reasoning)
            out.reasoning = text
            self._reasoning.clear()
        if self._arguments or self._calls:
            self._settle_arguments()
            out.calls += self._calls
            self._calls.clear()

    def _settle_arguments(self) -> None:
        if arguments := "".join(self._arguments):
            self._calls.append(CallDelta(self.num_calls - 1, None, arguments))
        self._arguments.clear()
