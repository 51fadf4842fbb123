"""`tercet bench` against a real gateway, whose own counters say what work was done."""

import json
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from tercet.cli.bench import main
from tercet.runtime.errors import StartupError
from tests.support.processes import Tercet

SMALL = "--prompt-tokens", 10, "--output-tokens", 5
KEY = "--api-key", "right"


@pytest.fixture(scope="module")
def target(tmp_path_factory, quick_render, quick_worker):
    flags = "--render", quick_render.address, "--workers", quick_worker.address, *KEY
    with Tercet(tmp_path_factory.mktemp("gateway"), "gateway", *flags) as process:
        process.http.headers["Authorization"] = "Bearer right"
        yield process.healthy()


@pytest.fixture
def bench(target, capsys):
    def run(*flags, status=0):
        assert main.run([target.url, *map(str, ("--json", "-", "--rounds", 1, *KEY, *flags))]) == status
        return json.loads(capsys.readouterr().out)["results"]

    return run


def test_the_command_with_a_peer(target, tmp_path):
    before = [target.metric(f"vllm:{kind}_tokens_total") for kind in ("prompt", "generation")]
    flags = [*KEY, *SMALL, "--peer", f"{target.url}/v1/", "--peer-api-key", "right", "--concurrency", 1, 3]
    flags += ["--requests", 3, "--json", tmp_path / "a.json", "--plot", tmp_path / "a.svg", "--progress"]
    command = [sys.executable, "-X", "importtime", "-m", "tercet", "bench", target.address, *map(str, flags)]
    ended = subprocess.run(command, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr
    assert "3 at once, round 3 of 3, peer" in ended.stderr
    assert " torch\n" not in ended.stderr

    # Two warm-ups of two requests, then 2 loads x 3 rounds x 2 sides x 3 requests.
    after = [target.metric(f"vllm:{kind}_tokens_total") for kind in ("prompt", "generation")]
    assert after == [before[0] + 4 * 16 + 36 * 10, before[1] + 4 * 8 + 36 * 5]
    text = (tmp_path / "a.json").read_text()
    assert "right" not in text
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in ended.stdout.splitlines()[2:6]]
    for result, name, row in zip(json.loads(text)["results"], ("1 at once", "3 at once"), rows[::2], strict=True):
        ours, peer = result["server"], result["peer"]
        for side in (ours, peer):
            assert [side[key] for key in ("model", "requests", "failed", "prompt_tokens")] == ["quick", 9, 0, 90]
            assert side["output_tokens"] == 45
        ratios = sorted(
            a / b for a, b in zip(ours["tokens_per_s_by_round"], peer["tokens_per_s_by_round"], strict=True)
        )
        assert result["ratio"] == pytest.approx(ratios[1])
        assert [*row[:3], row[4]] == [name, "server", "0/9", f"{ratios[1]:.2f}x"]
    assert ElementTree.parse(tmp_path / "a.svg").getroot().tag.endswith("svg")
    assert f"({ratios[1]:.2f}x)" in (tmp_path / "a.svg").read_text()


def test_named_workloads_and_what_is_cached(bench):
    prefill, prefix = bench("--workload", "prefill", "prefix")
    assert (prefill["counts"], prefill["server"]["inter_token_ms"]) == ("prompt", None)
    assert prefill["server"]["tokens_per_s"] == pytest.approx(1024 * prefill["server"]["requests_per_s"])
    assert prefix["server"]["tokens_per_s"] == pytest.approx(32 * prefix["server"]["requests_per_s"])
    assert [result["server"]["cached_tokens"] for result in (prefill, prefix)] == [0, 15 * 1024]


def test_only_a_given_seed_repeats_prompts(bench):
    flags = "--prompt-tokens", 40, "--output-tokens", 1, "--requests", 1, "--rounds", 2
    runs = [bench(*flags, *seed) for seed in ((), (), ("--seed", 7), ("--seed", 7))]
    assert [result["server"]["cached_tokens"] for (result,) in runs] == [0, 0, 0, 2 * 32]


@pytest.mark.parametrize(("flag", "least", "most"), [("--words", 10, 12), ("--chat", 30, 50)])
def test_words_at_an_arrival_rate(bench, flag, least, most):
    (result,) = bench(flag, *SMALL, "--rate", 100, "--requests", 8)
    assert (result["workload"]["name"], result["server"]["output_tokens"]) == ("100/s", 40)
    assert least <= result["server"]["prompt_tokens"] / 8 <= most


def test_refusals_are_counted_and_withhold_the_ratio(bench, target, tmp_path):
    peer = "--peer", target.url, "--peer-api-key", "right"
    (result,) = bench("--output-tokens", 9000, "--requests", 3, *peer, "--plot", tmp_path / "a.png", status=1)
    (failure,) = result["server"]["failures"]
    assert (failure["kind"], failure["count"], result["ratio"]) == ("HTTP 400", 3, None)
    assert "8192" in failure["example"]
    assert (result["server"]["tokens_per_s"], result["server"]["first_token_ms"]) == (0, None)
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")


def test_work_that_was_not_done_is_a_failure(bench):
    (result,) = bench("--prompt-tokens", 20, "--extra-body", '{"truncate_prompt_tokens": 16}', *SMALL[2:], status=1)
    expected = {"kind": "wrong prompt length", "count": 4, "example": "sent 20 tokens, and the server read 16"}
    assert result["server"]["failures"] == [expected]


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["--api-key", "wrong"], "HTTP 401.*check the API key"),
        (["--model", "absent"], "failed the warm-up.*HTTP 404.*absent"),
        (["--extra-body", '{"max_tokens": 3}'], "asked for 8 tokens and got 3"),
        (["--extra-body", '{"stream_options": null}'], "no usage"),
        (["--extra-body", '{"max_tokens": 8000}', "--model", "quick", "--timeout", 0.05], "timeout"),
    ],
)
def test_a_server_that_cannot_be_measured(bench, flags, said):
    with pytest.raises(StartupError, match=said):
        bench(*flags)


def test_the_peer_gets_no_key_but_its_own(bench, target):
    with pytest.raises(StartupError, match="HTTP 401"):
        bench("--peer", target.url)


def test_a_server_that_is_gone(start, quick_render):
    gone = start("gateway", "--render", quick_render.address)
    gone.kill()
    with pytest.raises(StartupError, match=f"Cannot list the models at {gone.url}/v1/models .cannot connect"):
        main.run([gone.url])
