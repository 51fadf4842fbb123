import http.server
import json
import signal
import subprocess
import sys
import threading

import pytest

from tests.support.processes import QUICK, Process, alive, eventually, free_port

COMMAND = sys.executable, "-m", "tercet", "run-batch"


def request(number, **body):
    body = {"messages": [{"role": "user", "content": f"Café {number}"}], "max_tokens": 4, "seed": number} | body
    return {"custom_id": f"r{number}", "method": "POST", "url": "/v1/chat/completions", "body": body}


def jsonl(requests):
    return "".join(json.dumps(one, ensure_ascii=False) + "\n" for one in requests)


def results(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def run(*flags):
    return subprocess.run([*COMMAND, *map(str, flags)], capture_output=True, text=True)


@pytest.fixture
def paths(tmp_path):
    return tmp_path / "in.jsonl", tmp_path / "out.jsonl"


def test_a_run_that_is_killed_leaves_no_process_and_goes_on_where_it_stopped(paths, quick_model, quick_server):
    source, output = paths
    requests = [request(number, max_tokens=24, ignore_eos=True) for number in range(60)]
    source.write_text(jsonl(requests))
    command = [*COMMAND, "-i", source, "-o", output, "--model", quick_model, *QUICK, "--max-concurrency", 2]
    with Process(command, source.parent, free_port()) as first:
        eventually(lambda: first.popen.poll() is not None or (output.exists() and output.stat().st_size), 240)
        first.popen.send_signal(signal.SIGSTOP)
        assert "Another run is writing" in run("-i", source, "-o", output, "--url", quick_server.url).stderr
        children = first.descendants()
        first.popen.kill()
        eventually(lambda: not any(map(alive, children)), 60)
    done = results(output)
    assert children
    assert 0 < len(done) < len(requests)
    output.write_bytes(output.read_bytes() + b'{"id": "batch_req_0", "custom_id": "r59", "resp')

    second = run("-i", source, "-o", output, "--url", quick_server.url)
    assert second.returncode == 0, second.stderr
    assert "60/60" in second.stderr
    whole = results(output)
    assert [one["custom_id"] for one in whole] == [one["custom_id"] for one in requests]
    assert all(one in whole for one in done)
    assert [path.name for path in output.parent.glob("*out*")] == ["out.jsonl"]
    for index in (0, -1):
        assert whole[index]["response"]["body"]["choices"] == quick_server.chat(**requests[index]["body"])["choices"]


def test_a_bad_line_fails_alone_and_is_run_once_it_is_mended(paths, quick_server):
    source, output = paths
    good = [request(0, stream=True), request(1) | {"url": "/v1/completions", "body": {"prompt": "a", "max_tokens": 1}}]
    bad = [request(0), request(2, temperature=-1), request(3, model="x"), request(4) | {"url": "/v1/load_lora_adapter"}]
    text = "\ufeff" + jsonl(good + bad).replace("\n", "\r\n") + '\n{"custom_id": "r5",\n[]\n' + "[" * 99999 + "\n"
    source.write_bytes(text.encode() + jsonl([request(6)]).encode("cp1252") + jsonl([request(7)]).encode().strip())
    flags = "-i", source, "-o", output, "--url", quick_server.url
    assert "3 succeeded and 8 failed" in run(*flags).stderr
    before = results(output)
    assert [(one["custom_id"], one["error"] and one["error"]["code"]) for one in before] == [
        *[("r0", None), ("r1", None), ("r0", "duplicate_custom_id"), ("r2", "http_400"), ("r3", "http_404")],
        *[("r4", "invalid_url"), *[(None, "invalid_json_line")] * 4, ("r7", None)],
    ]
    assert before[0]["response"]["body"]["object"] == "chat.completion"
    assert before[9]["error"]["message"].startswith("Line 11: it is not UTF-8")

    source.write_text(jsonl([request(2), *good]))
    assert "3 succeeded and 0 failed" in run(*flags).stderr
    assert results(output)[1:] == before[:2]
    assert results(output.with_name("out.jsonl.1.old")) == before


def test_results_of_another_version_of_the_model_are_not_kept(paths, quick_server, server):
    source, output = paths
    source.write_text(jsonl([request(0)]))
    for one in (quick_server, server):
        assert run("-i", source, "-o", output, "--url", one.url).returncode == 0
        [result], [card] = results(output), one.http.get("/v1/models").json()["data"]
        assert result["response"]["body"]["system_fingerprint"].split("_")[1] == card["version"]


def test_input_and_output_at_urls(quick_server):
    uploads = []

    class Store(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200 if "in" in self.path else 403)
            self.end_headers()
            self.wfile.write(jsonl([request(0), request(1)]).encode())

        def do_PUT(self):
            uploads.append(self.rfile.read(int(self.headers["Content-Length"])))
            self.send_response(204)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Store) as store:
        threading.Thread(target=store.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{store.server_port}"
        served, refused = (
            run("-i", f"{url}/{name}?key=secret", "-o", f"{url}/out", "--url", quick_server.url) for name in ("in", "x")
        )
        store.shutdown()
    assert served.returncode == 0, served.stderr
    assert [json.loads(line)["custom_id"] for line in b"".join(uploads).splitlines()] == ["r0", "r1"]
    assert refused.stderr == f"tercet: {url}/x answers with HTTP 403.\n"


def test_slips_are_named_before_anything_starts(paths):
    source, output = paths
    source.write_text(jsonl([request(0)]), "utf-16")
    for flags, words in {
        ("-i", source, "-o", output, "no/model"): "not UTF-8",
        ("-i", source, "-o", source, "--url", "127.0.0.1:1"): "the same file",
        ("-i", source, "-o", "", "no/model"): "unset variable",
    }.items():
        assert words in run(*flags).stderr
    assert not output.exists()
