"""Files and batches, through the OpenAI SDK."""

import contextlib
import json
import signal

import openai
import pytest

from tests.support.clients import openai_client
from tests.support.processes import Redis, Tercet, as_messages, eventually

CHAT, ENDED = "/v1/chat/completions", ("completed", "failed", "cancelled", "expired")


@pytest.fixture(scope="module")
def fleet(tmp_path_factory, quick_render, quick_worker):
    with Redis(logs := tmp_path_factory.mktemp("batches")) as redis:
        services = "--render", quick_render.address, "--workers", quick_worker.address

        @contextlib.contextmanager
        def gateway(*flags, database=0):
            shared = () if database is None else ("--redis-url", f"{redis.url}/{database}")
            with Tercet(logs, "gateway", *services, *shared, "--api-key", "unused", "another-key", *flags) as process:
                process.http.headers["Authorization"] = "Bearer unused"
                yield process.healthy()
                assert "Traceback" not in process.log, process.log

        gateway.redis = redis
        yield gateway


@pytest.fixture(scope="module", params=[0, None], ids=["redis", "memory"])
def front(fleet, request):
    with fleet(database=request.param) as gateway:
        yield gateway


def body_of(number, tokens=4):
    return {
        "model": "quick",
        "messages": as_messages(f"Line {number}"),
        "max_tokens": tokens,
        "seed": number,
        "ignore_eos": True,
    }


def jsonl(bodies, url=CHAT):
    lines = (
        {"custom_id": str(number), "method": "POST", "url": url, "body": body} for number, body in enumerate(bodies)
    )
    return "".join(json.dumps(line) + "\n" for line in lines).encode()


def submit(client, content, endpoint=CHAT):
    file = client.files.create(file=("in.jsonl", content), purpose="batch")
    return client.batches.create(input_file_id=file.id, endpoint=endpoint, completion_window="24h").id


def ended(client, batch_id):
    return eventually(lambda: (batch := client.batches.retrieve(batch_id)).status in ENDED and batch, 200)


def results(client, file_id):
    lines = [json.loads(line) for line in client.files.content(file_id).content.splitlines()]
    assert len({line["custom_id"] for line in lines}) == len(lines)
    return {int(line["custom_id"]): line for line in lines}


def test_each_line_gets_the_routes_own_reply(front):
    client, bodies = (
        openai_client(front),
        [body_of(0), body_of(1) | {"stream": True}, {"model": "absent", "messages": as_messages("Hi")}, {}],
    )
    batch = ended(client, submit(client, b"\xef\xbb\xbf" + jsonl(bodies).replace(b"\n", b"\r\n\r\n").rstrip()))
    assert (batch.status, batch.request_counts.model_dump()) == ("completed", {"total": 4, "completed": 2, "failed": 2})
    for number, line in results(client, batch.output_file_id).items():
        assert line["response"]["body"]["choices"] == front.post(CHAT, **body_of(number))["choices"]
    assert {n: line["response"]["status_code"] for n, line in results(client, batch.error_file_id).items()} == {
        2: 404,
        3: 400,
    }
    assert client.files.retrieve(batch.output_file_id).purpose == "batch_output"
    batch = ended(
        client, submit(client, jsonl([{"input": "Hi", "max_output_tokens": 2}], "/v1/responses"), "/v1/responses")
    )
    assert (results(client, batch.output_file_id)[0]["response"]["body"]["store"], batch.error_file_id) == (False, None)


@pytest.mark.parametrize(
    ("content", "errors"),
    [
        (jsonl([{}]) + b"{\n" + jsonl([{}]), [("invalid_json_line", 2), ("duplicate_custom_id", 3)]),
        (b"\n" * 200_000 + jsonl([{}], "/v1/embeddings"), [("url_mismatch", 200_001)]),
        (jsonl([{}]).decode().strip().encode("utf-16"), [("invalid_json_line", 1)]),
        (b"\n", [("empty_file", None)]),
        (jsonl([{}, {"x": "a" * (9 << 20)}]), [("line_too_long", 2)]),
    ],
    ids=["lines", "url", "utf-16", "blank", "long"],
)
def test_a_bad_file_fails_its_batch_and_names_the_lines(front, content, errors):
    batch = ended(client := openai_client(front), submit(client, content))
    assert (batch.status, [(error.code, error.line) for error in batch.errors.data]) == ("failed", errors)


def test_files_and_batches_are_their_keys_alone(front):
    own, stranger, content = openai_client(front, "another-key"), openai_client(front), bytes(range(256)) * 9000
    files = [own.files.create(file=(f"é {number}", content), purpose="batch") for number in range(3)]
    assert (files[1].filename, files[1].bytes, own.files.content(files[1].id).content) == ("é 1", len(content), content)
    assert list(own.files.list(limit=2)) == files[::-1] == list(own.files.list(order="asc"))[::-1]
    batch_id = own.batches.create(input_file_id=files[0].id, endpoint=CHAT, completion_window="24h").id
    assert [batch.id for batch in own.batches.list()] == [batch_id]
    assert not {batch_id, files[0].id} & {one.id for one in (*stranger.batches.list(), *stranger.files.list())}
    for attempt, name in (
        *((call, files[0].id) for call in (stranger.files.retrieve, stranger.files.content, stranger.files.delete)),
        *((call, batch_id) for call in (stranger.batches.retrieve, stranger.batches.cancel)),
        (lambda name: stranger.batches.create(input_file_id=name, endpoint=CHAT, completion_window="24h"), files[0].id),
    ):
        with pytest.raises(openai.NotFoundError):
            attempt(name)
    for file in own.files.list(limit=1):  # as a script tidies up, while it pages
        assert own.files.delete(file.id).deleted
    assert list(own.files.list()) == []
    with pytest.raises(openai.BadRequestError, match="purpose"):
        own.files.create(file=b"{}", purpose="fine-tune")


def test_a_cancelled_batch_keeps_its_results(front):
    client = openai_client(front)
    batch_id = submit(client, jsonl(body_of(number, 50) for number in range(5000)))
    eventually(lambda: client.batches.retrieve(batch_id).request_counts.completed)
    assert client.batches.cancel(batch_id).status == "cancelling"
    batch = ended(client, batch_id)
    assert (batch.status, batch.error_file_id) == ("cancelled", None)
    assert 0 < len(results(client, batch.output_file_id)) == batch.request_counts.completed < 5000


def test_a_batch_outlives_its_gateways(fleet):
    flags = "--takeover-timeout", 1, "--max-batch-concurrency", 8
    with fleet(*flags, database=1) as frozen:
        client = openai_client(frozen)
        batch_id = submit(client, jsonl(body_of(number, 30) for number in range(300)))
        eventually(lambda: client.batches.retrieve(batch_id).request_counts.completed)
        frozen.popen.send_signal(signal.SIGSTOP)
        with fleet(*flags, database=1) as killed:
            eventually(lambda: killed.metric("tercet:usage_tokens_total"))
        frozen.popen.send_signal(signal.SIGCONT)
        lines = results(client, ended(client, batch_id).output_file_id)
        assert (sorted(lines), frozen.metric("tercet:claimed_jobs_total")) == (list(range(300)), 2)
        for number in range(0, 300, 7):
            assert lines[number]["response"]["body"]["choices"] == frozen.post(CHAT, **body_of(number, 30))["choices"]


def test_a_batch_that_runs_out_of_time_or_room_says_so(fleet):
    with fleet("--max-stored-bytes", 30_000, database=2) as small:
        batch = ended(client := openai_client(small), submit(client, jsonl(map(body_of, range(80)))))
        assert (batch.status, batch.errors.data[0].code) == ("failed", "storage_full")
        assert 0 < len(results(client, batch.output_file_id)) == batch.request_counts.completed < 80
        with pytest.raises(openai.APIStatusError, match="--max-stored-bytes") as refusal:
            submit(client, bytes(20_000))
        assert refusal.value.status_code == 507
    with fleet("--expected-models", "late", database=3) as first:
        batch_id = submit(openai_client(first), jsonl([body_of(0) | {"model": "late"}] * 3))
    with contextlib.closing(type(fleet.redis.client).from_url(f"{fleet.redis.url}/3")) as stored:
        key = f"tercet:v1:stored:batch:{batch_id.removeprefix('batch_')}"
        stored.hset(key, "batch", json.dumps(json.loads(stored.hget(key, "batch")) | {"expires_at": 1}))
        stored.zadd("tercet:v1:jobs:batch", {key.removeprefix("tercet:v1:stored:"): 0})
    with fleet("--expected-models", "late", database=3) as second:
        batch = ended(client := openai_client(second), batch_id)
        codes = [line["error"]["code"] for line in results(client, batch.error_file_id).values()]
        assert (batch.status, codes) == ("expired", ["batch_expired"] * 3)


def test_a_tenants_limit_cuts_no_line_short(fleet, tmp_path):
    (tenants := tmp_path / "tenants.yaml").write_text("tenants:\n  few: {keys: [few-tokens], tokens_per_minute: 100}\n")
    with fleet("--tenants-file", tenants, database=None) as front:
        client, body = openai_client(front, "few-tokens"), body_of(0, None) | {"min_tokens": 300, "stop": "e"}
        [line] = results(client, ended(client, submit(client, jsonl([body]))).output_file_id).values()
        assert line["response"]["body"]["choices"] == front.post(CHAT, **body)["choices"]
