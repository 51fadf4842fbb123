"""What happens between a parser and the caller: stop strings are matched, and unfinished arguments wait.

The parser comes first because only it knows what is the answer. Stop strings spare the reasoning and the calls.
"""

from itertools import dropwhile

from tercet.replies.parser import ReplyParser
from tercet.replies.reply import CallDelta, ParsedDelta
from tercet_gateway.output.arguments import ArgumentBuffer
from tercet_gateway.output.stops import StopMatcher


class ParsedOutput:
    def __init__(self, parser: ReplyParser, stops: StopMatcher | None) -> None:
        self.parser, self._stops = parser, stops
        self._call, self._arguments = 0, ArgumentBuffer()

    def feed(self, token_id: int | None, text: str, out: ParsedDelta, *, armed: bool) -> None:
        self.parser.feed(token_id, text, parsed := ParsedDelta())
        self._pass_on(parsed, out, armed=armed)

    def finish(self, out: ParsedDelta, *, is_cut: bool, armed: bool) -> None:
        """`is_cut`: the model did not choose to end here, so nothing that is open may pass for finished."""
        self.parser.finish(parsed := ParsedDelta(), is_cut=is_cut)
        if is_cut:  # what the parser still held of the open call may be the start of its markup
            self._arguments.flush()
            parsed.calls = list(dropwhile(lambda call: call.name is None, parsed.calls))
        self._pass_on(parsed, out, armed=armed)
        if not is_cut:
            self._end_arguments(out)

    def flush(self, out: ParsedDelta) -> None:
        """The text that might have begun a stop string."""
        if self._stops:
            out.content += self._stops.flush()

    def _pass_on(self, parsed: ParsedDelta, out: ParsedDelta, *, armed: bool) -> None:
        out.reasoning += parsed.reasoning
        if parsed.content and not (self._stops and self._stops.matched is not None):
            out.content += self._stops.feed(parsed.content, armed=armed) if self._stops else parsed.content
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
