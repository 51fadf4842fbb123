"""Whether calls come back, with no flags, as each chat template in a folder writes them.

Each reply is read by the gateway's decoder whole, byte by byte, and split in two at every byte, once with the
template's markers as special tokens and once with them as plain text.
"""

import argparse
import random
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from tercet.runtime.errors import StartupError
from tests.support.template_replies import TemplateModel, Turn, random_turn

_WEATHER = ("get_weather", {"city": "Oslo", "days": 3})
_AWKWARD = {"old": "if a < b:\n    say(\"Tromsø\", '東京')", "new": "C:\\new && {x}", "line": "125", "all": True}
_NESTED = {"where": {"near": ["a b", "c"], "deep": {"n": -2.5}}, "rows": [{"id": 1}, {"id": 2}]}
_WALKS = 3
_TURNS = (
    Turn([_WEATHER]),
    Turn([_WEATHER, ("clock", {})], content="Let me see."),
    Turn([("clock", {}), _WEATHER], reasoning="I wonder."),
    Turn([("edit", _AWKWARD)], content="Let me see.", reasoning="I wonder."),
    Turn([("mcp__db__find-rows", _NESTED)]),
    Turn(content="It rains.", reasoning="I wonder."),
)


def faults(source: str, turns: list[Turn], *, every_split: bool, grammars: bool) -> list[str] | None:
    """The first fault of each turn that was misread. None if the template writes no call."""
    found = []
    for tokens in True, False:
        model = TemplateModel(source, tokens=tokens)
        if model.write(_TURNS[0]) is None:
            return None
        for written in filter(None, map(model.write, turns)):
            if grammars and written.tools:
                fault = next(model.walk_faults(written, random.Random(0), _WALKS), None)
            else:
                fault = next(model.faults(written, every_split=every_split), None)
            if fault:
                found.append(f"{'tokens' if tokens else 'text'}, {fault}")
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds *.jinja")
    parser.add_argument("--only", default="*", help="a pattern for the files' names")
    parser.add_argument("--random", type=int, default=0, help="this many seeded turns, in place of the usual ones")
    parser.add_argument("--quick", action="store_true", help="only whole and byte by byte")
    parser.add_argument("--grammars", action="store_true", help="read random replies under a forced call's grammar")
    args = parser.parse_args()
    turns = [random_turn(random.Random(seed)) for seed in range(args.random)] or list(_TURNS)
    passed, failed, without_calls = list[str](), list[str](), list[str]()
    for path in sorted(args.folder.glob(f"{args.only}.jinja")):
        try:
            found = faults(
                path.read_text(encoding="utf-8-sig"), turns, every_split=not args.quick, grammars=args.grammars
            )
        except StartupError as error:
            found = None
            print(f"{path.stem}: not served: {error}")
        (without_calls if found is None else failed if found else passed).append(path.stem)
        if found:
            print(f"{path.stem}: {len(found)} of {2 * len(turns)} misread", found[0], sep="\n    ", flush=True)
    print(f"{len(without_calls)} write no call: {', '.join(without_calls)}")
    print(f"{len(passed)} of {len(passed) + len(failed)} have no fault")


if __name__ == "__main__":
    main()
