import subprocess
import sys

import pytest

from tercet_gateway import check

TENANTS = "tenants:\n  a:\n    keys:\n      - {key: sk-secret-1, name: old, expires: 2020-01-31}\n"


@pytest.fixture
def checked(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(*arguments, **files):
        for name, text in files.items():
            (tmp_path / name).write_text(text)
        status, printed = check.run(list(arguments)), capsys.readouterr().out
        assert "secret" not in printed
        return status, printed.splitlines()

    return run


def test_an_expired_key_is_only_a_warning(checked):
    assert checked("t", t=TENANTS) == (
        0,
        [
            "warning: t: tenant a, keys, entry 1: old expired at 2020-02-01 00:00:00 UTC.",
            "ok: t has 1 tenant and 1 key.",
        ],
    )


def test_every_mistake_of_a_tenants_file(checked):
    more = "    weight: 0\n    models:\n  b:\n    keys: [none, {key: sk-secret-2, expires: 1/2/2027}]\n"
    status, lines = checked("t", "absent", t=TENANTS + more)
    places = "a, weight", "a, models", "b, keys, entry 1", "b, keys, entry 2, expires"
    assert (status, [line.split(": ")[2] for line in lines[:-1]]) == (1, [f"tenant {place}" for place in places])
    assert lines[-1] == "error: Cannot read absent (No such file or directory)."


def test_every_mistake_of_a_config(checked):
    status, lines = checked(
        "c", c="port: many\napi-key:\n  - sk-secret\nmax-modl-len:\n  - 5\nlog-level: loud\nseed: 1\n"
    )
    assert (status, sorted(line.split(": ")[1] for line in lines)) == (1, ["c, line 1", "c, line 4", "c, line 6"])


@pytest.mark.parametrize(
    ("config", "complaint"),
    [
        ("host: 0.0.0.0", "anyone on the network"),
        ("redis-fail-closed: true", "needs --redis-url"),
        ("model: org/one\nper-model: {org/two: {}}", "not among the models"),
        ("tenants-file: t\napi-key: sk-secret-1", "given twice"),
        ("port: [", "not YAML"),
    ],
)
def test_what_stops_a_service_fails_the_check(checked, config, complaint):
    status, lines = checked("c", c=config, t=TENANTS)
    assert status == 1
    assert complaint in lines[-1]


def test_the_command_needs_no_model_redis_or_library_of_the_other_images(tmp_path):
    (tmp_path / "t").write_text(TENANTS)
    (tmp_path / "c").write_text("model: nobody/nothing\ntenants-file: t\nredis-url: redis://127.0.0.1:1\n")
    absent = "torch", "numba", "transformers", "tokenizers", "huggingface_hub", "safetensors", "jinja2", "httpx"
    script = (
        f"import socket, sys; sys.modules.update(dict.fromkeys({absent})); socket.socket.connect = None; "
        "from tercet.cli.main import main; main()"
    )
    for arguments in (["c"], ["gateway", "--config", "c", "--render", "127.0.0.1:1"]):
        command = [sys.executable, "-c", script, "check", *arguments]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
        assert (done.returncode, done.stdout.count("ok: "), done.stderr) == (0, 2, "")
