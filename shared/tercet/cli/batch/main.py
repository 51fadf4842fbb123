"""The command's flags, and the server that it starts unless it is given one."""

import argparse
import asyncio
import logging
import os
import secrets
from pathlib import Path
from typing import TYPE_CHECKING, cast

from tercet.cli import client
from tercet.cli.batch import files
from tercet.cli.batch.results import ResultsFile
from tercet.cli.batch.runner import BatchRunner, Target
from tercet.cli.terminal import print_note
from tercet.runtime import batch_lines
from tercet.runtime.argument_types import base_url, count
from tercet.runtime.errors import StartupError

if TYPE_CHECKING:
    from tercet.runtime.settings import ServeSettings

_SHARED_CONCURRENCY = 64


def run(argv: list[str]) -> int:
    """Returns the exit status, which is 0 once every line has a result."""
    args, serve_flags = _parser().parse_known_args(argv)
    if args.url and serve_flags:
        raise StartupError(f"With --url no server is started, so {serve_flags[0]} cannot apply; drop one of the two.")
    settings = None if args.url else _serve_settings(serve_flags, args)
    given, wanted = Path(args.input_file), Path(args.output_file)
    if os.path.isfile(given) and os.path.exists(wanted) and given.samefile(wanted):
        raise StartupError("-i and -o are the same file; choose another -o.")
    with files.copy_of_input(args.input_file) as source:
        _require_a_request(source)
        with files.open_output(args.output_file, args.output_tmp_dir) as results:
            if settings:
                _serve_and_run(settings, source, results, args.max_concurrency)
            else:
                target = Target(args.url, client.api_key(args), args.max_concurrency or _SHARED_CONCURRENCY)
                asyncio.run(BatchRunner(source, results, target).run())
    failed, advice = results.num_failed, "; see each one's `error`" if results.num_failed else ""
    print_note(f"{len(results) - failed} succeeded and {failed} failed{advice}.")
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "tercet run-batch",
        "%(prog)s -i FILE -o FILE (MODEL [the flags of tercet serve] | --url URL)",
        "Run a file of requests in OpenAI's batch format. After a stop, the same command goes on where it was.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("-i", "--input-file", required=True, type=_place, metavar="FILE", help="JSON lines, in a file or at a URL")
    add("-o", "--output-file", required=True, type=_place, metavar="FILE", help="A file, or a URL that takes a PUT")
    add("--output-tmp-dir", type=Path, metavar="X", help="Where results wait for a URL, so that such a run can go on")
    add("--max-concurrency", type=count, metavar="X", help="By default 64 with --url, else twice what the workers run")
    add("--enable-metrics", action="store_true", help="Serve /metrics at --host and --port while the batch runs")
    add("--url", type=base_url, help="Use this gateway, and start none")
    add("--api-key", metavar="KEY", help="For --url; by default the first in TERCET_API_KEY, or VLLM_API_KEY")
    return parser


def _place(text: str) -> str:
    if not text:
        raise argparse.ArgumentTypeError("it is empty, as an unset variable leaves it")
    return text


def _require_a_request(source: Path) -> None:
    """Before a model is loaded for a file of another kind."""
    first = None
    for line in batch_lines.read_lines(source):
        if not line.error:
            return
        first = first or line.error["message"]
    raise StartupError(f"No line of the input is a request. {first or 'It is empty.'}")


def _serve_settings(flags: list[str], args: argparse.Namespace) -> "ServeSettings":
    """The gateway is for this process alone, so it has a key that nobody else knows."""
    from tercet.cli import main
    from tercet.runtime import lifecycle, logs

    os.environ.setdefault("TERCET_LOG_LEVEL", "warning")  # so that the progress bar stays whole
    _, settings = main.parse(["serve", *flags])
    logs.configure("run-batch", settings.log_level, settings.log_format)
    logging.getLogger("httpx").setLevel(logging.WARNING)  # it would log a signed URL
    private: dict[str, object] = {"api_key": [secrets.token_urlsafe()], "root_path": "", "shutdown_delay": 0}
    private |= dict.fromkeys(["tenants_file", "redis_url", "ssl_certfile", "ssl_keyfile"])
    if not args.enable_metrics:
        private |= {"host": "127.0.0.1", "port": lifecycle.free_port()}
    return cast("ServeSettings", settings.model_copy(update=private))


def _serve_and_run(settings: "ServeSettings", source: Path, results: ResultsFile, concurrency: int | None) -> None:
    from tercet.cli.serve import main as serve

    most = concurrency or 2 * settings.num_workers * settings.max_num_seqs
    runner = BatchRunner(source, results, Target(serve.local_url(settings), settings.api_key[0], most))
    serve.run(settings, runner.run)
    if not runner.finished:
        raise StartupError(f"Stopped after {len(results)} results; the same command goes on from here.")
