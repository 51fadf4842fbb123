"""A call's arguments arrive in pieces, and may be cut off anywhere. This tells which of their values are finished."""

import pydantic_core

_ENDS_A_LITERAL = frozenset(' \t\r\n,:[]{}"')


def is_object(arguments: str) -> bool:
    try:
        return isinstance(pydantic_core.from_json(arguments, allow_inf_nan=False), dict)
    except ValueError:
        return False


class ArgumentBuffer:
    """Holds back a number or constant until its end is seen, since `12` may be the start of `125000`. An unfinished
    string, list or object shows that it is open, but with `whole_values` it is held back too."""

    def __init__(self, *, whole_values: bool = False) -> None:
        self._whole_values = whole_values
        self._held: list[str] = []
        self._depth, self._in_string, self._escaped = 0, False, False

    @property
    def is_open(self) -> bool:
        return self._depth > 0

    def feed(self, text: str) -> str:
        """Return the text that is now safe to show."""
        end = None
        for position, character in enumerate(text):
            if self._in_string:
                self._in_string = self._escaped or character != '"'
                self._escaped = not self._escaped and character == "\\"
            elif character not in _ENDS_A_LITERAL:
                continue
            else:
                self._in_string = character == '"'
                self._depth += (character in "[{") - (character in "]}")
            if not self._whole_values or (character == "}" and self._depth == 0):
                end = position + 1
            elif character == "," and self._depth == 1 and not self._in_string:
                end = position
        if end is None:
            self._held.append(text)
            return ""
        shown = self.flush() + text[:end]
        self._held.append(text[end:])
        return shown

    def flush(self) -> str:
        """What was held back, once it is known that the model ended the arguments itself."""
        held, self._held = "".join(self._held), []
        return held
