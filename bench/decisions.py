"""What more prompts about a long state cost: 16 questions against one, and four orders of a choice against one.

Every request has a state that no cache has seen.
"""

import argparse
import json
import random
import statistics
import time
from typing import Any

from harness import post, row, serve

_STATE_TOKENS = 2000
_WORDS = (
    *("order", "late", "box", "price", "lid", "blue", "week", "phone"),
    *("call", "store", "bill", "help", "paid", "sent", "good", "bad"),
)
_QUESTIONS = {word: {"type": "noul", "instructions": f"Does the note mention the word {word}?"} for word in _WORDS}
_TEAMS = {"billing": "charges and refunds", "shipping": "delivery", "product": "defects", "account": "signing in"}
_CHOICE = {"questions": {"team": {"type": "choice", "instructions": "Which team takes this?", "criteria": _TEAMS}}}
_PAIRS: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    "questions": ({"questions": {"order": _QUESTIONS["order"]}}, {"questions": _QUESTIONS}),
    "orders": (_CHOICE, _CHOICE | {"average_orders": True}),
}


def seconds(url: str, state_tokens: int, fields: dict[str, Any]) -> float:
    state = " ".join(random.choices(_WORDS, k=state_tokens))  # a token each
    started = time.perf_counter()
    reply = json.loads(post(f"{url}/v1/systemone", {"state": state, **fields}))
    elapsed_s = time.perf_counter() - started
    assert reply["answers"].keys() == fields["questions"].keys()
    return elapsed_s


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Any other flag goes to `tercet serve`.")
    parser.add_argument("model")
    parser.add_argument("--only", choices=_PAIRS)
    arguments, flags = parser.parse_known_args()
    with serve(arguments.model, flags) as url:
        seconds(url, 100, _CHOICE)
        print(row(["", "one, s", "all, s", "median ratio", "least", "most"]))
        for name in [arguments.only] if arguments.only else _PAIRS:
            # The prompts share whole cache blocks only, so the lengths cover a block's worth of remainders.
            lengths = range(_STATE_TOKENS - 16, _STATE_TOKENS + 16, 3)
            pairs = [[seconds(url, length, fields) for fields in _PAIRS[name]] for length in lengths]
            ratios = [many / one for one, many in pairs]
            times = [f"{statistics.median(column):.2f}" for column in zip(*pairs, strict=True)]
            print(row([name, *times, *(f"{pick(ratios):.2f}x" for pick in (statistics.median, min, max))]))


if __name__ == "__main__":
    main()
