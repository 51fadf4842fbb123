"""A chat with someone at a keyboard."""

import contextlib
import sys

from tercet.cli.terminal import screen
from tercet.cli.terminal.client import Failure
from tercet.cli.terminal.conversation import Conversation

_KEYS = "/new starts afresh, /undo forgets the last exchange, Ctrl-C stops an answer, and Ctrl-D leaves."
_PROMPT = "> "


def converse(conversation: Conversation) -> None:
    _edit_lines()
    screen.aside(f"Chatting with {screen.one_line(conversation.fields['model'])}.\n{_KEYS}\n")
    while True:
        try:
            if (line := _read()).strip() == "/exit":
                return
            if line.strip():
                _obey(conversation, line)
                screen.aside("")
        except KeyboardInterrupt:
            screen.aside("")
        except EOFError:
            screen.aside("")
            return


def _edit_lines() -> None:
    if screen.takes_escapes(sys.stdout):
        with contextlib.suppress(ImportError):  # Python can be built without it
            import readline

            if "libedit" not in (readline.__doc__ or ""):
                readline.parse_and_bind("set enable-bracketed-paste on")  # pasted lines are then one message


def _read() -> str:
    if sys.stdout.isatty():
        return input(_PROMPT)
    screen.aside(_PROMPT, end="")  # `input` would put it among the answers
    return input()


def _obey(conversation: Conversation, line: str) -> None:
    """Other lines that start with a slash are messages: a path, say, or Qwen's /no_think."""
    match line.strip():
        case "/new":
            conversation.exchanges.clear()
            screen.aside("Starting afresh.")
        case "/undo":
            screen.aside("Forgot the last exchange." if conversation.exchanges else "There is nothing to forget.")
            del conversation.exchanges[-1:]
        case "/help":
            screen.aside(_KEYS)
        case _:
            try:
                conversation.ask(line)
            except Failure as failure:
                screen.complain(failure)
                may_be_full = failure.status in (400, 413) and conversation.exchanges
                screen.aside(
                    "That message is left out of the chat." + (" /undo or /new makes room." * bool(may_be_full))
                )
