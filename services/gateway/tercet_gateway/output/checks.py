"""A grammar cannot enforce every rule of a schema, so an answer or a call is checked again once it has ended."""

from collections.abc import Mapping

from tercet.replies.reply import ParsedDelta
from tercet.runtime.errors import InvalidRequest, quoted
from tercet.schemas.validation import validator_for
from tercet_gateway.output.arguments import ArgumentBuffer


class SchemaChecks:
    """For one choice. A call is checked before any client is told that it has ended, since agents then run it."""

    def __init__(self, answer: str, calls: Mapping[str, str]) -> None:
        """Schemas are JSON texts, those of calls by function."""
        self._answer_schema, self._call_schemas = answer, calls
        self._answer: list[str] = []
        self._arguments: list[str] = []
        self._name, self._buffer = "", ArgumentBuffer()

    def add(self, parsed: ParsedDelta, *, is_whole: bool) -> None:
        """`is_whole`: the reply ends here, by the model's choice."""
        for _, name, arguments in parsed.calls:
            if name is not None:
                self._name, self._arguments, self._buffer = name, [], ArgumentBuffer()
            if arguments and self._name in self._call_schemas:
                self._arguments.append(arguments)
                self._buffer.feed(arguments)
                if not self._buffer.is_open:
                    self._check_call()
        if is_whole and self._buffer.is_open:
            self._check_call()
        self._answer += [parsed.content] if self._answer_schema else []
        if is_whole and self._answer_schema and not self._name:
            _check(self._answer_schema, "".join(self._answer), "The answer")

    def _check_call(self) -> None:
        _check(self._call_schemas[self._name], "".join(self._arguments), f"A call to {quoted(self._name)}")


def _check(schema: str, text: str, subject: str) -> None:
    if fault := validator_for(schema).fault(text):
        raise InvalidRequest(f"{subject} breaks a rule of its schema that cannot be enforced token by token: {fault}.")
