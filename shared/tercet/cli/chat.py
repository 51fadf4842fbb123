"""The `tercet chat` command. It takes the flags of `vllm chat`."""

import argparse
import contextlib
import sys
import time
from dataclasses import dataclass, field
from typing import Any

from tercet.cli import terminal
from tercet.cli.client import Client, ClientError, connect, new_parser
from tercet.cli.terminal import print_note
from tercet.runtime.argument_types import count, json_object, number, positive

_MODELS, _CHAT = "/v1/models", "/v1/chat/completions"
_SAMPLING: dict[str, dict[str, Any]] = {
    "max_tokens": {"type": count, "metavar": "N"},
    "seed": {"type": int, "metavar": "N"},
    "top_k": {"type": int, "metavar": "N"},
    **{name: {"type": number, "metavar": "X"} for name in ("temperature", "top_p", "min_p", "repetition_penalty")},
    "stop": {"nargs": "+", "metavar": "TEXT"},
    "reasoning_effort": {"metavar": "LEVEL"},
}
_KEYS = "/new starts afresh, /undo forgets the last exchange, Ctrl-C stops an answer, and Ctrl-D leaves."
_PROMPT = "> "


class _StreamedReply:
    """One streamed reply, shown as it comes. Its text goes to standard output, and its reasoning to standard error."""

    def __init__(self) -> None:
        self.text = ""
        self.finish_reason: str | None = None
        self._tokens = 0
        self._asked = time.perf_counter()
        self._first: float | None = None
        self._last = 0.0
        self._reasoning = False
        self._shown = ""  # the last piece of the part, reasoning or text, that is being written

    def add_event(self, event: Any) -> None:
        if usage := event.get("usage"):
            self._tokens = int(usage["completion_tokens"])
        for choice in event["choices"]:
            if choice.get("index"):
                continue
            delta, self.finish_reason = choice["delta"], choice.get("finish_reason") or self.finish_reason
            reasoning, text = delta.get("reasoning") or delta.get("reasoning_content"), delta.get("content")
            if reasoning or text or self.finish_reason:
                self._last = time.perf_counter()
                self._first = self._first or self._last
            if reasoning:
                self._show(reasoning, reasoning=True)
            if text:
                self.text += text
                self._show(text, reasoning=False)

    def end_part(self) -> None:
        """So that whatever comes next starts a line."""
        if self._shown and not self._shown.endswith("\n"):
            self._write("\n")
        if self._reasoning:
            print_note("")
        self._shown, self._reasoning = "", False

    def format_stats(self) -> str:
        parts = [f"{self._tokens} token{'s' * (self._tokens != 1)}"] if self._tokens else []
        if self._first:
            parts.append(f"first token in {self._first - self._asked:.2f} s")
            if self._tokens > 1 and self._last > self._first:
                parts.append(f"{(self._tokens - 1) / (self._last - self._first):.1f} tokens/s")
        if self.finish_reason == "length":
            parts.append("cut off by --max-tokens or the context")
        return f"[{', '.join(parts)}]"

    def _show(self, piece: str, *, reasoning: bool) -> None:
        if reasoning != self._reasoning:
            self.end_part()
            self._reasoning = reasoning
            if reasoning:
                print_note("Reasoning:")
        if piece := terminal.escape_controls(piece):
            self._shown = piece
            self._write(piece)

    def _write(self, piece: str) -> None:
        if self._reasoning:
            print_note(piece, end="")
        else:
            sys.stdout.write(piece)
            sys.stdout.flush()


def _choose_model(client: Client, named: str | None) -> str:
    """It asks even when one is named, so that a wrong address, key or name shows before the user has typed."""
    with client.parsing(_MODELS):
        tasks = {str(card["id"]): card.get("task") for card in client.get(_MODELS)["data"]}
    if not tasks:
        raise ClientError(f"{client.url} is not ready: it has found no model yet.")
    if named:
        if named not in tasks:
            raise ClientError(f"{client.url} has no model {named}; it serves {', '.join(tasks)}.")
        return named
    if not any(tasks.values()):
        raise ClientError(f"{client.url} does not look like Tercet (its models state no task); give --model-name.")
    if (first := next((name for name, task in tasks.items() if task == "generate"), None)) is None:
        raise ClientError(f"{client.url} has no model that generates text; it serves {', '.join(tasks)}.")
    return first


@dataclass
class _Conversation:
    """A chat's history, and the request that adds to it."""

    client: Client
    fields: dict[str, Any]  # of every request
    system_prompt: str | None
    timeout_s: float
    show_stats: bool
    exchanges: list[tuple[str, str]] = field(default_factory=list)

    def ask(self, question: str) -> None:
        """After an error the history is as it was. After Ctrl-C it has as much of the answer as had come."""
        streaming = {"stream": True, "stream_options": {"include_usage": True}}
        body, reply = self.fields | streaming | {"messages": self._messages(question)}, _StreamedReply()
        try:
            with contextlib.closing(self.client.events(_CHAT, body, self.timeout_s)) as events:
                for event in events:
                    with self.client.parsing(_CHAT):
                        reply.add_event(event)
        except KeyboardInterrupt:
            self._remember(question, reply)
            raise
        finally:
            reply.end_part()
        if not reply.finish_reason:
            raise ClientError(f"{self.client.url} hung up before the end of its reply.")
        self._remember(question, reply)
        if self.show_stats:
            print_note(reply.format_stats())

    def _remember(self, question: str, reply: _StreamedReply) -> None:
        if reply.text:  # some templates refuse an empty turn
            self.exchanges.append((question, reply.text))

    def _messages(self, question: str) -> list[dict[str, str]]:
        turns = [] if self.system_prompt is None else [("system", self.system_prompt)]
        for asked, answered in self.exchanges:
            turns += [("user", asked), ("assistant", answered)]
        return [{"role": role, "content": content} for role, content in [*turns, ("user", question)]]


def run(argv: list[str]) -> int:
    """Returns the exit status."""
    args = _parse(argv)
    client = connect(args)
    fields = {name: value for name in _SAMPLING if (value := getattr(args, name)) is not None}
    fields |= args.extra_body | {"model": _choose_model(client, args.model_name)}
    show_stats = sys.stderr.isatty() if args.stats is None else args.stats
    conversation = _Conversation(client, fields, args.system_prompt, args.timeout, show_stats)
    if args.quick is None and sys.stdin.isatty():
        _repl(conversation)
        return 0
    # With -q, standard input may be a script's own, or a pipe that never closes.
    question = sys.stdin.read().rstrip("\r\n") if args.quick is None else args.quick
    if not question.strip():
        raise ClientError("There is no message; give one with -q or on standard input, or run this on a terminal.")
    conversation.ask(question)
    return 0


def _parse(argv: list[str]) -> argparse.Namespace:
    about = "Chat with a model that Tercet is serving. If standard input is not a terminal, all of it is one message."
    parser = new_parser("chat", about)
    add = parser.add_argument
    add("--model-name", "--model", metavar="NAME", help="By default the first that generates text")
    add("--system-prompt", metavar="TEXT", help="Opens the conversation")
    add("-q", "--quick", metavar="MESSAGE", help="Print the answer to this message, and leave")
    add("--stats", action=argparse.BooleanOptionalAction, help="Time each answer; by default only on a terminal")
    add("--timeout", type=positive, default=600, metavar="S", help="Give up after this many seconds of silence (600)")

    add = parser.add_argument_group("fields of each request", "Those left out have the server's defaults.").add_argument
    for name, options in _SAMPLING.items():
        add(f"--{name.replace('_', '-')}", **options)
    add("--extra-body", type=json_object, default={}, metavar="JSON", help="Any others")
    return parser.parse_args(argv)


def _repl(conversation: _Conversation) -> None:
    """A chat with someone at a keyboard."""
    _enable_line_editing()
    print_note(f"Chatting with {terminal.one_line(conversation.fields['model'])}.\n{_KEYS}\n")
    while True:
        try:
            if (line := _read()).strip() == "/exit":
                return
            if line.strip():
                _handle_line(conversation, line)
                print_note("")
        except KeyboardInterrupt:
            print_note("")
        except EOFError:
            print_note("")
            return


def _enable_line_editing() -> None:
    if terminal.supports_ansi(sys.stdout):
        with contextlib.suppress(ImportError):  # Python can be built without it
            import readline

            if "libedit" not in (readline.__doc__ or ""):
                readline.parse_and_bind("set enable-bracketed-paste on")  # pasted lines are then one message


def _read() -> str:
    if sys.stdout.isatty():
        return input(_PROMPT)
    print_note(_PROMPT, end="")  # `input` would put it among the answers
    return input()


def _handle_line(conversation: _Conversation, line: str) -> None:
    """Other lines that start with a slash are messages: a path, say, or Qwen's /no_think."""
    match line.strip():
        case "/new":
            conversation.exchanges.clear()
            print_note("Starting afresh.")
        case "/undo":
            print_note("Forgot the last exchange." if conversation.exchanges else "There is nothing to forget.")
            del conversation.exchanges[-1:]
        case "/help":
            print_note(_KEYS)
        case _:
            try:
                conversation.ask(line)
            except ClientError as error:
                terminal.print_error(error)
                may_be_full = error.status in (400, 413) and conversation.exchanges
                print_note("That message is left out of the chat." + " /undo or /new makes room." * bool(may_be_full))
