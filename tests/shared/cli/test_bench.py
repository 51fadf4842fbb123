"""The parts of `tercet bench` that need no server."""

import itertools
import random
import statistics

import pytest

from tercet.cli.bench import arguments, table
from tercet.cli.bench.client import Round, Server
from tercet.cli.bench.events import EventReader, RequestFailure, RequestMetrics
from tercet.cli.bench.results import Percentiles, summarize
from tercet.cli.bench.workloads import WORKLOADS, SampleRequest, Workload, sample_requests
from tercet.runtime.errors import StartupError

JOB = SampleRequest([1, 2], 2, 3, 0, None)
TOKEN = b'data: {"choices": [{"text": "a"}]}\n\n'
END = b'data: {"choices": [{"text": "", "finish_reason": "length"}]}\n\n'
USAGE = b'data: {"choices": [], "usage": {"prompt_tokens": 2, "completion_tokens": 3}}\n\ndata: [DONE]\n\n'


def read(*pieces):
    """A piece comes each second."""
    reader = EventReader(started=0)
    for now, piece in enumerate(pieces, 1):
        reader.feed(piece, now)
    return reader.answer(JOB)


def test_only_chunks_with_output_are_timed():
    role = b'data:{"choices": [{"delta": {"role": "assistant", "content": ""}}]}\r\n\r\n'
    thought = b'data: {"choices": [{"delta": {"reasoning": "a"}}]}\n\n'
    answer = read(role, thought, b": keep-alive\n\n", TOKEN[:9], TOKEN[9:] + TOKEN, END, USAGE)
    assert answer == RequestMetrics(first_token_s=2, gaps_s=[3, 0], prompt_tokens=2, cached_tokens=0, output_tokens=3)
    assert read(role, END, USAGE)[:2] == (2, [])


@pytest.mark.parametrize(
    ("stream", "said"),
    [
        (TOKEN, "cut off"),
        (b"<html>Hello</html>\n", "cut off"),
        (TOKEN + b'data: {"error": {"message": "No worker\\u001b."}}\n\n', r"error event: 'No worker\\x1b.'"),
        (b"data: [1]\n\n", "malformed event"),
        (b"data: {\n\n", "malformed event"),
        (END + b'data: {"usage": {"prompt_tokens": null}}\n\n', "no usage"),
        (END + USAGE.replace(b"3", b"4"), "wrong output length"),
        (END + USAGE.replace(b"2", b"4"), "wrong prompt length"),
    ],
)
def test_bad_streams(stream, said):
    with pytest.raises(RequestFailure, match=said):
        read(stream)


def test_figures():
    def rounds(*seconds):
        return [Round(each, 0.9 * each, [RequestMetrics(each, [0.01, 0.03], 2, 0, 3)] * 2, []) for each in seconds]

    result = summarize(WORKLOADS["batch"], [Server("a"), Server("b")], [rounds(1, 2, 3), rounds(5, 3, 6)])
    assert (result.server.tokens_per_s, result.peer.tokens_per_s, result.ratio) == (3, 1.2, 2)
    assert result.server.first_token_ms == Percentiles(2000, 3000, 3000, 3000)
    assert result.server.per_output_token_ms.p50 == pytest.approx(20)
    cells = [cell.strip() for cell in table.table([result]).splitlines()[2].split("|")[1:-1]]
    assert cells == ["batch", "server", "0/6", "3.0", "2.00x", "2,000 / 3,000 / 3,000", "20.0 / 30.0 / 30.0"]
    assert "the client used 90% of a core" in next(table.warnings([result]))


def test_arrivals_are_poisson():
    jobs = sample_requests(Workload("", 4000, None, 0, 1, 1, rate=50), random.Random(0), words=False)
    gaps = [later.due_s - earlier.due_s for earlier, later in itertools.pairwise(jobs)]
    assert [statistics.mean(gaps), statistics.stdev(gaps)] == pytest.approx([0.02, 0.02], rel=0.06)


def test_sizes():
    def loads(line):
        found = arguments.workloads(arguments.parse(["host", *line.split()]))
        return [(one.name, one.requests, one.concurrency) for one in found]

    assert loads("") == [("single", 2, 1), ("batch", 16, 16), ("prefill", 3, 1), ("prefix", 16, 8)]
    assert loads("--shared-tokens 0") == [("1 at once", 4, 1)]
    assert loads("--rate 0.5 2") == [("0.5/s", 5, None), ("2/s", 20, None)]
    assert loads("--rate 2 --concurrency 8") == [("2/s, 8 at once", 20, 8)]


@pytest.mark.parametrize(
    "line",
    [
        "--peer ftp://host",
        "--peer http://user:secret@host",
        "--peer host:port",
        "--peer-model m",
        "--rounds 0",
        "--rate nan",
        "--concurrency -1",
        "--requests 2 --concurrency 4",
        "--requests 99999999",
        "--workload huge",
        "--rate 1 --workload batch",
        "--extra-body []",
        "--plot a.gif",
        "--json absent/a.json",
    ],
)
def test_mistakes_are_refused_by_name(line, capsys):
    with pytest.raises((SystemExit, StartupError)) as refusal:  # noqa: PT012
        given = arguments.parse(["host", *line.split()])
        arguments.servers(given), arguments.workloads(given)
    assert line.split()[0] in capsys.readouterr().err + str(refusal.value)
