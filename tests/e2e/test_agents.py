"""The real Claude Code and Codex, with no network but loopback, on a server whose replies are scripted."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.models import CHAT_MODEL

BENCH = Path(__file__).parents[2] / "bench/agents.py"


@pytest.fixture(scope="module")
def runs():
    done = subprocess.run([sys.executable, BENCH, CHAT_MODEL, "--json"], capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr
    return {run["name"]: run for run in map(json.loads, done.stdout.splitlines())}


def finished(run):
    assert (run["status"], run["mended"]) == (0, True), run["output"]
    assert "The greeting is mended." in run["output"]
    return run["requests"]


@pytest.mark.parametrize(("name", "turns"), [("Claude Code", 7), ("Codex", 5), ("Codex, patching", 5)])
def test_an_agent_mends_a_file_and_its_prompts_stay_cached(runs, name, turns):
    requests = finished(runs[name])
    assert [request["outcome"] for request in requests] == ["completed"] * turns
    assert min(request["cached_tokens"] / request["prompt_tokens"] for request in requests[1:]) > 0.9


@pytest.mark.parametrize("name", ["Claude Code, overflowing", "Codex, overflowing"])
def test_an_agent_whose_prompt_is_too_long_compacts_it_and_goes_on(runs, name):
    requests = finished(runs[name])
    refused = [request["outcome"] for request in requests].index("refused")
    assert requests[-1]["prompt_tokens"] < requests[refused - 1]["prompt_tokens"] + 1000
