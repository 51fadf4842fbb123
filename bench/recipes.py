"""How many of a file's `vllm serve` command lines `tercet serve` takes, and why it refuses the rest.

The file has the arguments of one command on each line, quoted for a shell. The settings are checked as at start-up,
short of what needs the model. With --start, some lines are then served on a small model, and must give a reply.
"""

import argparse
import json
import shlex
from collections import Counter
from pathlib import Path

from harness import send, serve
from tercet.cli import main as tercet
from tercet.cli.serve.per_model import settings_per_model
from tercet.runtime.errors import StartupError
from tercet.runtime.settings import ServeSettings


def read_commands(path: Path) -> dict[int, list[str]]:
    """By line number, without comments and a leading `vllm serve`."""
    lines = enumerate(path.read_text(encoding="utf-8-sig").splitlines(), 1)
    commands = {number: shlex.split(line, comments=True) for number, line in lines}
    return {number: words[2:] if words[0] == "vllm" else words for number, words in commands.items() if words}


def report(commands: dict[int, list[str]]) -> None:
    ignored, refusals, without_template = Counter[str](), 0, 0
    for number, words in commands.items():
        try:
            command_line = tercet.read(["serve", *words])
            settings = command_line.settings
            assert isinstance(settings, ServeSettings)
            settings_per_model(settings)
        except (StartupError, SystemExit) as error:  # argparse prints its own reason
            refusals += 1
            print(f"line {number}, {words[0]}: {error}")
            continue
        ignored.update(command_line.ignored)
        template = settings.chat_template or ""
        without_template += template.endswith(".jinja") and not Path(template).exists()
    taken = len(commands) - refusals
    print(f"\nTaken: {taken} of {len(commands)} ({taken / len(commands):.1%})")
    print(f"Of those, {without_template} name a --chat-template file that is not here")
    print("With no effect:", ", ".join(f"{flag} ({count})" for flag, count in ignored.most_common()) or "none")


def start(number: int, model: str, flags: list[str]) -> None:
    chat = {"messages": [{"role": "user", "content": "Why is the sky blue?"}], "temperature": 0, "max_tokens": 12}
    with serve(model, flags) as url, send(f"{url}/v1/chat/completions", chat) as reply:
        message = json.load(reply)["choices"][0]["message"]
    print(f"line {number}:", {key: value for key, value in message.items() if value}, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--start", type=int, nargs="+", default=[], metavar="LINE", help="Serve these lines too")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="In place of their own")
    args = parser.parse_args()
    if not (commands := read_commands(args.file)):
        parser.error(f"{args.file} has no command")
    if missing := set(args.start) - commands.keys():
        parser.error(f"line {min(missing)} has no command")
    report(commands)
    for number in args.start:
        start(number, args.model, commands[number][1:])


if __name__ == "__main__":
    main()
