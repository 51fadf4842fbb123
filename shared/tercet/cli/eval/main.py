"""The command's flags, and its requests: each example is asked in the given order, and then averaged over orders."""

import argparse
import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from tqdm import tqdm

from tercet.cli import client, reports
from tercet.cli.client import Client, ClientError
from tercet.cli.eval import examples
from tercet.cli.eval.examples import Columns, Example
from tercet.cli.eval.scores import Outcome, Prediction, Report
from tercet.cli.eval.table import table
from tercet.cli.terminal import print_error, print_note
from tercet.runtime.argument_types import count, json_file, picture_file
from tercet.runtime.errors import StartupError

_ROUTE, _TIMEOUT_S = "/v1/systemone", 600
_OF_ONE_EXAMPLE, _BUSY = (400, 413), (429, 503)
_RETRY_DELAYS_S = 0.5, 1, 2, 4, 8, 16, 32  # longer in all than a limit a minute can hold out
_MAX_FAILURES_SHOWN = 10


class _Asker:
    def __init__(self, gateway: Client, args: argparse.Namespace, options: dict[str, str | None]) -> None:
        self.model: str = args.model or ""
        self._gateway = gateway
        question = {"type": "choice", "instructions": args.question, "criteria": options}
        self._body = {"model": args.model, "instructions": args.instructions, "questions": {"eval": question}}

    def ask(self, example: Example) -> Outcome:
        plain, averaged = (self._post({"state": example.state, "average_orders": way}) for way in (False, True))
        with self._gateway.parsing(_ROUTE):
            self.model, agreement = plain["model"], averaged["diagnostics"]["eval"]["order_agreement"]
            return Outcome(example.place, example.label, _prediction(plain), _prediction(averaged), agreement)

    def _post(self, fields: dict[str, Any]) -> Any:
        for delay_s in _RETRY_DELAYS_S:
            try:
                return self._gateway.post(_ROUTE, self._body | fields, _TIMEOUT_S)
            except ClientError as error:
                if error.status not in _BUSY:
                    raise
            time.sleep(delay_s)
        return self._gateway.post(_ROUTE, self._body | fields, _TIMEOUT_S)


def _prediction(reply: Any) -> Prediction:
    answer = reply["answers"]["eval"]
    return Prediction(answer["choice"], answer["probabilities"], reply["diagnostics"]["eval"]["label_mass"])


def run(argv: list[str]) -> int:
    """Returns the exit status."""
    args = _parse(argv)
    options = _options(args.option)
    given = examples.read(args.file, Columns(args.text_column, args.label_column), args.encoding, [*options])
    options = options or dict.fromkeys(sorted({example.label for example in given}, key=examples.folded))
    asker, given, outcomes = _Asker(client.connect(args), args, options), given[: args.limit], list[Outcome]()
    try:
        failures = _ask_all(asker, given, args.concurrency, outcomes)
    finally:
        if outcomes:  # after Ctrl-C or the server's end, those that were answered
            _report(Report.of(asker.model, args.question, options, outcomes), args)
        if 0 < len(outcomes) < len(given):
            print_note(f"Only {len(outcomes):,} of {len(given):,} examples are scored.")
    for failure in failures[:_MAX_FAILURES_SHOWN]:
        print_error(failure)
    return int(bool(failures))


def _ask_all(asker: _Asker, given: Sequence[Example], concurrency: int, outcomes: list[Outcome]) -> list[str]:
    """Adds to `outcomes` in order, and returns why the server refused each of the others."""
    failures, pending, threads = [], dict[int, Future[Outcome]](), ThreadPoolExecutor(concurrency)
    try:
        for index, example in enumerate(tqdm(given, unit=" examples", leave=False, disable=None)):
            for later in range(index + len(pending), min(index + 2 * concurrency, len(given))):
                pending[later] = threads.submit(asker.ask, given[later])
            try:
                outcomes.append(pending.pop(index).result())
            except ClientError as error:
                if error.status not in _OF_ONE_EXAMPLE:
                    raise
                failures.append(f"{example.place}: {error}")
    finally:
        threads.shutdown(wait=False, cancel_futures=True)
    return failures


def _report(report: Report, args: argparse.Namespace) -> None:
    def save_plot(path: Path) -> None:
        from tercet.cli.eval import plot  # matplotlib takes half a second to import

        plot.save(report, path)

    reports.write(args, report, table(report), save_plot)


def _parse(argv: list[str]) -> argparse.Namespace:
    parser = client.new_parser("eval", "Score a model's decisions for accuracy, calibration and sensitivity to order.")
    parser.usage = "%(prog)s FILE --question TEXT [flags]"
    add = parser.add_argument
    add("file", type=Path, metavar="FILE", help="CSV or JSON lines, with a text and a label for each example")
    add("--question", required=True, type=_text, metavar="TEXT", help="What to ask about each text")
    add(
        "--option",
        action="append",
        nargs="+",
        default=[],
        type=_text,
        metavar=("NAME", "DESCRIPTION"),
        help="Once for each possible answer, in the order to try; by default the file's labels, sorted",
    )
    add("--instructions", metavar="TEXT", help="The system message")
    add("--model", type=_text, metavar="NAME", help="By default the server's first")
    add("--text-column", default="text", type=_text, metavar="NAME", help="By default text")
    add("--label-column", default="label", type=_text, metavar="NAME", help="By default label")
    add("--encoding", type=_encoding, metavar="NAME", help="By default UTF-8, or UTF-16 where the file shows that")
    add("--limit", type=count, metavar="N", help="Score only the first N examples")
    add("--concurrency", type=count, default=4, metavar="N", help="Examples at once (4)")
    add("--json", type=json_file, metavar="FILE", help="Write every answer here; - prints them in place of the table")
    add("--plot", type=picture_file, metavar="FILE", help="Draw the scores as .svg, .png or .pdf")
    args = parser.parse_args(argv)
    if isinstance(args.json, Path) and args.json.exists() and args.file.exists() and args.json.samefile(args.file):
        parser.error("--json names the file of examples; choose another")
    return args


def _options(given: list[list[str]]) -> dict[str, str | None]:
    if any(len(words) > 2 for words in given):
        raise StartupError("--option takes a name and a description in quotes; give it once for each option.")
    if len({examples.folded(words[0]) for words in given}) < len(given):
        raise StartupError("Two of --option have the same name, but for case or spaces; rename one.")
    if len(given) == 1 or len(given) > examples.MAX_OPTIONS:
        raise StartupError(f"Give --option once for each of 2 to {examples.MAX_OPTIONS} options.")
    return {name: description[0] if description else None for name, *description in given}


def _text(text: str) -> str:
    if not text.strip():
        raise argparse.ArgumentTypeError("it is empty, as an unset variable leaves it")
    return text.strip()


def _encoding(name: str) -> str:
    try:
        "a".encode(name)
    except (LookupError, ValueError):
        raise argparse.ArgumentTypeError("it names no encoding; try cp1252") from None
    return name
