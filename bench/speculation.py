"""Edits, whose replies mostly repeat their prompts: speculation on against off. The two servers take turns."""

import argparse
import colorsys
import difflib
import inspect
import json
import secrets
import statistics
import textwrap
import time

from harness import post, row, serve

_EDITS = {
    "rename": f"```python\n{inspect.getsource(colorsys.rgb_to_hsv)}```\nRewrite this, renaming `maxc` to `top`.",
    "annotate": f"```python\n{inspect.getsource(statistics.median)}```\nRewrite this function with type hints added.",
    "reword": f'Repeat this text exactly, but with "string" in place of "text":\n\n{inspect.getdoc(textwrap.dedent)}',
}


def edit(url: str, task: str) -> tuple[str, float]:
    """The reply, and the seconds for the whole request, with nothing cached."""
    messages = [{"role": "user", "content": task}]
    body = {"messages": messages, "temperature": 0, "max_tokens": 200, "cache_salt": secrets.token_hex(8)}
    started = time.perf_counter()
    reply = json.loads(post(f"{url}/v1/chat/completions", body))
    return reply["choices"][0]["message"]["content"], time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Any other flag goes to the server that speculates.")
    parser.add_argument("model")
    parser.add_argument("--rounds", type=int, default=3)
    arguments, flags = parser.parse_known_args()
    with (
        serve(arguments.model, flags) as on,
        serve(arguments.model, ["--speculative-config", '{"method": "none"}']) as off,
    ):
        print(row(["edit", "repeated", "on, s", "off, s", "ratio"]))
        for name, task in _EDITS.items():
            turns = [(edit(on, task), edit(off, task)) for _ in range(arguments.rounds)]
            [text] = {text for turn in turns for text, _ in turn}
            copies = difflib.SequenceMatcher(None, task, text, autojunk=False).get_matching_blocks()
            repeated = sum(copy.size for copy in copies if copy.size >= 16) / len(text)
            times = [
                f"{statistics.median(seconds for _, seconds in column):.2f}" for column in zip(*turns, strict=True)
            ]
            ratio = statistics.median(slow / fast for (_, fast), (_, slow) in turns)
            print(row([name, f"{repeated:.0%}", *times, f"{ratio:.2f}x"]), flush=True)


if __name__ == "__main__":
    main()
