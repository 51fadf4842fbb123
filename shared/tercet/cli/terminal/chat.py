"""The `tercet chat` command. It takes the flags of `vllm chat`."""

import argparse
import sys
from typing import Any

from tercet.cli.terminal import arguments, prompt
from tercet.cli.terminal.client import Failure
from tercet.cli.terminal.conversation import Conversation, choose_model
from tercet.runtime.argument_types import count, json_object, number, positive

_SAMPLING: dict[str, dict[str, Any]] = {
    "max_tokens": {"type": count, "metavar": "N"},
    "seed": {"type": int, "metavar": "N"},
    "top_k": {"type": int, "metavar": "N"},
    **{name: {"type": number, "metavar": "X"} for name in ("temperature", "top_p", "min_p", "repetition_penalty")},
    "stop": {"nargs": "+", "metavar": "TEXT"},
    "reasoning_effort": {"metavar": "LEVEL"},
}


def run(words: list[str]) -> int:
    """Returns the exit status."""
    given = _parse(words)
    client = arguments.client(given)
    fields = {name: value for name in _SAMPLING if (value := getattr(given, name)) is not None}
    fields |= given.extra_body | {"model": choose_model(client, given.model_name)}
    show_figures = sys.stderr.isatty() if given.stats is None else given.stats
    conversation = Conversation(client, fields, given.system_prompt, given.timeout, show_figures)
    if given.quick is None and sys.stdin.isatty():
        prompt.converse(conversation)
        return 0
    # With -q, standard input may be a script's own, or a pipe that never closes.
    question = sys.stdin.read().rstrip("\r\n") if given.quick is None else given.quick
    if not question.strip():
        raise Failure("There is no message; give one with -q or on standard input, or run this on a terminal.")
    conversation.ask(question)
    return 0


def _parse(words: list[str]) -> argparse.Namespace:
    about = "Chat with a model that Tercet is serving. If standard input is not a terminal, all of it is one message."
    parser = arguments.new_parser("chat", about)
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
    return parser.parse_args(words)
