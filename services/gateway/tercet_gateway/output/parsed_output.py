"""What happens between a parser and the caller: stop strings are matched, and unfinished arguments wait.

The parser comes first because only it knows what belongs to a call, where stop strings do not apply.
"""

from tercet_gateway.output.arguments import ArgumentBuffer
from tercet_gateway.output.parsers.base import CallDelta, ParsedDelta
from tercet_gateway.output.parsers.parser import ReplyParser
from tercet_gateway.output.stops import StopMatcher


class ParsedOutput:
    def __init__(self, parser: ReplyParser, stops: StopMatcher | None) -> None:
        self.parser, self._stops = parser, stops
        self._holds_reasoning = False  # whether the stop matcher's text is reasoning, rather than content
        self._call, self._arguments = 0, ArgumentBuffer()

    def feed(self, token_id: int | None, text: str, out: ParsedDelta, *, armed: bool) -> None:
        self.parser.feed(token_id, text, parsed := ParsedDelta())
        self._pass_on(parsed, out, armed=armed)
        if self._stops and self.parser.in_reasoning and not parsed.content:
            self._switch(out, reasoning=True)

    def finish(self, out: ParsedDelta, *, is_cut: bool, armed: bool) -> None:
        """`is_cut`: the model did not choose to end here, so nothing that is open may pass for finished."""
        self.parser.finish(parsed := ParsedDelta())
        if is_cut:
            self._arguments.flush()
            parsed.calls = [call._replace(arguments="") for call in parsed.calls if call.name is not None]
        self._pass_on(parsed, out, armed=armed)
        self._end_arguments(out)

    def flush(self, out: ParsedDelta) -> None:
        """The text that might have begun a stop string."""
        if self._stops:
            self._add(self._stops.flush(), out)

    def _pass_on(self, parsed: ParsedDelta, out: ParsedDelta, *, armed: bool) -> None:
        for reasoning, text in ((True, parsed.reasoning), (False, parsed.content)):
            if text and not (self._stops and self._stops.matched is not None):
                self._switch(out, reasoning=reasoning)
                self._add(self._stops.feed(text, armed=armed) if self._stops else text, out)
        if parsed.calls:
            self._pass_calls(parsed.calls, out)
        elif parsed.reasoning or parsed.content:
            self._end_arguments(out)

    def _pass_calls(self, calls: list[CallDelta], out: ParsedDelta) -> None:
        for number, name, arguments in calls:
            if name is not None:
                self.flush(out)
                self._end_arguments(out)
                self._call, self._arguments = number, ArgumentBuffer()
            if (shown := self._arguments.feed(arguments)) or name is not None:
                out.calls.append(CallDelta(number, name, shown))

    def _end_arguments(self, out: ParsedDelta) -> None:
        if held := self._arguments.flush():
            out.calls.append(CallDelta(self._call, None, held))

    def _switch(self, out: ParsedDelta, *, reasoning: bool) -> None:
        if reasoning != self._holds_reasoning:
            self.flush(out)
            self._holds_reasoning = reasoning

    def _add(self, text: str, out: ParsedDelta) -> None:
        if self._holds_reasoning:
            out.reasoning += text
        else:
            out.content += text
