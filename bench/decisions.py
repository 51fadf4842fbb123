"""What more questions cost: 16 about a long state, against one. Every request has a state that no cache has seen."""

import argparse
import json
import random
import statistics
import time

from harness import post, row, serve

_STATE_TOKENS = 2000
_WORDS = (
    *("order", "late", "box", "price", "lid", "blue", "week", "phone"),
    *("call", "store", "bill", "help", "paid", "sent", "good", "bad"),
)


def seconds(url: str, state_tokens: int, num_questions: int) -> float:
    state = " ".join(random.choices(_WORDS, k=state_tokens))  # a token each
    questions = {
        word: {"type": "noul", "instructions": f"Does the note mention the word {word}?"}
        for word in _WORDS[:num_questions]
    }
    started = time.perf_counter()
    reply = json.loads(post(f"{url}/v1/systemone", {"state": state, "questions": questions}))
    elapsed_s = time.perf_counter() - started
    assert len(reply["answers"]) == num_questions
    return elapsed_s


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Any other flag goes to `tercet serve`.")
    parser.add_argument("model")
    arguments, flags = parser.parse_known_args()
    with serve(arguments.model, flags) as url:
        seconds(url, 100, 2)
        # The questions share whole cache blocks only, so the lengths cover a block's worth of remainders.
        lengths = range(_STATE_TOKENS - 16, _STATE_TOKENS + 16, 3)
        pairs = [(seconds(url, length, 1), seconds(url, length, len(_WORDS))) for length in lengths]
    ratios = [many / one for one, many in pairs]
    times = [f"{statistics.median(column):.2f}" for column in zip(*pairs, strict=True)]
    print(row(["1 question, s", "16 questions", "median ratio", "least", "most"]))
    print(row([*times, *(f"{pick(ratios):.2f}x" for pick in (statistics.median, min, max))]))


if __name__ == "__main__":
    main()
