"""How many of the schemas that pydantic and Zod write are served, and whether what comes back is valid.

Each schema goes through render's rewriting and the gateway's check. In place of a model, random walks of the grammar
write the values, which break far more rules than a model's would. A type is served if it is taken and some walk ends
in a success. A success that the schema's own library refuses is invalid if the jsonschema package refuses it too.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pydantic

sys.path.insert(0, str(Path(__file__).parents[1]))

from harness import row
from tests.support.pydantic_types import MODELS
from tests.support.walks import is_valid, successes

_PACKAGES = "zod@4", "zod-to-json-schema@3", "openai@6"
_Case = tuple[str, str, dict[str, Any], Callable[[str], bool]]
"""Who wrote a schema, the type's name, the schema, and whether that library takes a text."""


def _pydantic_cases() -> Iterator[_Case]:
    for name, model in MODELS.items():

        def takes(text: str, model: Any = model) -> bool:
            try:
                model.model_validate_json(text)
            except (pydantic.ValidationError, ArithmeticError, OSError):
                return False
            return True

        yield "pydantic", name, model.model_json_schema(), takes


def _zod_cases() -> Iterator[_Case]:
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["npm", "install", "--prefix", folder, "--silent", "--ignore-scripts", *_PACKAGES], check=True)
        command, env = (
            ["node", str(Path(__file__).with_suffix(".cjs"))],
            os.environ | {"NODE_PATH": f"{folder}/node_modules"},
        )
        with subprocess.Popen(command, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as node:
            assert node.stdout
            for number, (writer, name, schema) in enumerate(json.loads(node.stdout.readline())):

                def takes(text: str, number: int = number) -> bool:
                    assert node.stdout
                    print(json.dumps([number, text]), file=node.stdin, flush=True)
                    return bool(json.loads(node.stdout.readline()))

                yield writer, name, schema, takes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--walks", type=int, default=20)
    args, totals = parser.parse_args(), defaultdict[str, Counter[str]](Counter)
    for cases in _pydantic_cases(), _zod_cases():
        for writer, name, schema, takes in cases:
            counts = totals[writer]
            counts["Types"] += 1
            try:
                texts = successes(schema, random.Random(name), args.walks)
            except ValueError as error:
                print(f"{writer}, {name}: refused: {error}")
                continue
            stricter = [text for text in texts if not takes(text)]
            invalid = [text for text in stricter if not is_valid(schema, text)]
            counts.update({"Served": bool(texts), "Values": len(texts), "Invalid": len(invalid)})
            counts["Types that check more than their schema says"] += bool(stricter)
            if invalid or stricter or not texts:
                fault = "invalid" if invalid else "the library refuses" if stricter else "no success"
                print(f"{writer}, {name}: {fault}: {(invalid or stricter or [''])[0][:100]!r}")
    columns = list(totals["pydantic"])
    print(row(["Written by", *columns]))
    for writer, counts in totals.items():
        print(row([writer, *(str(counts[column]) for column in columns)]))


if __name__ == "__main__":
    main()
