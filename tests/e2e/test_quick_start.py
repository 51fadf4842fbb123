"""Runs the commands of the README's quick start, as they stand there but for the port."""

import json
import os
import re
import shlex
import subprocess
from pathlib import Path

import httpx
import pytest

from tests.support.processes import Terminal, alive, eventually, free_port

ROOT = Path(__file__).parents[2]
MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
# What `make test ARGS=...` or a developer's shell would pass on, and a new user does not have.
INHERITED = re.compile(r"MAKE.*|MFLAGS|ARGS|MODEL|TERCET_.*|VLLM_.*|OMP_NUM_THREADS")


@pytest.mark.timeout(900)  # it may have to download the model
def test_the_quick_start():
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    environment = {name: value for name, value in os.environ.items() if not INHERITED.fullmatch(name)}
    environment |= {"PORT": str(port), "TERCET_URL": url}
    [section] = re.findall(r"^## Quick start\n(.*?)^## ", (ROOT / "README.md").read_text(), re.MULTILINE | re.DOTALL)
    section = section.replace("http://127.0.0.1:8000", url)
    blocks = "".join(re.findall(r"^```\w*\n(.*?)^```", section, re.MULTILINE | re.DOTALL))
    run, curl, chat, status = blocks.replace("\\\n", "").splitlines()

    def output(command):
        ended = subprocess.run(["sh", "-c", command], cwd=ROOT, env=environment, capture_output=True, text=True)
        assert ended.returncode == 0, ended.stderr
        return ended.stdout

    with Terminal(["bash", "-c", run], environment, ROOT) as server:
        eventually(lambda: "Ctrl-C stops it" in server.log or server.popen.poll() is not None, 800)
        assert f"Tercet is serving {MODEL} at {url}/v1" in server.log

        reply = json.loads(output(curl))
        assert reply["model"] == MODEL
        assert "scatter" in reply["choices"][0]["message"]["content"]
        assert output(chat) == "The capital of France is Paris.\n"
        table = output(status)
        assert re.search(rf"^{MODEL} +generate +ready +1 +1 +0$", table, re.MULTILINE), table
        assert re.search(r"^[0-9a-f]{16} +ready +0 +0 +0% ", table, re.MULTILINE), table

        [page] = re.findall(r"<(http.*?)>", section)
        assert httpx.get(page, trust_env=False).raise_for_status().headers["content-type"].startswith("text/html")

        # The greeting suggests the same things.
        its_curl, its_chat = re.findall(r"^  (\S.*)", server.log.partition("Tercet is serving")[2], re.MULTILINE)
        assert shlex.split(its_curl) == shlex.split(curl)
        assert shlex.split(its_chat) == [str(ROOT.resolve() / ".venv/bin/tercet"), "chat", "--url", url]
        assert f"The playground is at {page}\n" in server.log

        family = server.descendants()
        assert len(family) >= 5  # the supervisor, three services and the engine
        server.type("\x03")
        server.wait()
        assert not any(map(alive, family))
        # make writes *** if the server's status is not 0.
        assert not re.search(r"Traceback|Lost|\*\*\*", server.log)
