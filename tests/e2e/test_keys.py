"""Lists of models and revocation, on two gateways that share a Redis and a tenants file."""

import contextlib
import json
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import anthropic
import openai
import psutil
import pytest
import yaml
from transformers import AutoModelForCausalLM

from tests.support.adapters import save_adapter
from tests.support.clients import anthropic_client, openai_client
from tests.support.processes import Redis, Tercet, as_messages, eventually

HI, CHAT = as_messages("Hi"), "/v1/chat/completions"
TENANTS = {
    "ops": {"keys": ["sk-secret-ops"], "admin": True},
    "plain": {"keys": ["sk-secret-plain"], "models": ["alias"]},
    "tuned": {"keys": ["sk-secret-tuned"], "models": ["sql"]},
    "nothing": {"keys": ["sk-secret-nothing"], "models": []},
}
ENDLESS = {"ignore_eos": True, "logit_bias": {"50": 100}}


def bearer(name):
    return {"Authorization": f"Bearer sk-secret-{name}"}


@pytest.fixture(scope="module")
def fleet(tmp_path_factory, quick_model, quick_render):
    """`quick` comes first and has only a render service. `base`, or `alias`, has a worker and the adapter `sql`."""
    folder, names = tmp_path_factory.mktemp("keys"), ("--served-model-name", "base", "alias")
    save_adapter(AutoModelForCausalLM.from_pretrained(quick_model), folder / "sql", 1)

    def write(**more):
        (folder / "next").write_text(yaml.safe_dump({"tenants": TENANTS | more}))
        (folder / "next").replace(folder / "tenants.yaml")

    write()
    with contextlib.ExitStack() as stack:
        redis = stack.enter_context(Redis(folder))
        render = stack.enter_context(Tercet(folder, "render", quick_model, *names))
        flags = "--num-threads", 1, "--lora-modules", "sql=sql"
        worker = stack.enter_context(Tercet(folder, "worker", quick_model, *names, *flags))
        flags = (
            *("--render", f"{quick_render.ready().address},{render.address}", "--workers", worker.address),
            *("--tenants-file", "tenants.yaml", "--redis-url", redis.url, "--redis-timeout", 20),
            *("--worker-timeout", 600, "--takeover-timeout", 5, "--enable-tokenizer-info-endpoint"),
        )
        gateways = [stack.enter_context(Tercet(folder, "gateway", *flags)) for _ in range(2)]
        for gateway in gateways:
            gateway.healthy().http.headers.update(bearer("ops"))
            eventually(lambda one=gateway: len(one.http.get("/v1/models").json()["data"]) == 4)
        yield SimpleNamespace(gateways=gateways, worker=psutil.Process(worker.popen.pid), write=write)
        for gateway in gateways:
            assert "Traceback" not in gateway.log, gateway.log
            assert "sk-secret" not in gateway.log


def taken(fleet, name):
    return [gateway.http.get("/v1/models", headers=bearer(name)).status_code == 200 for gateway in fleet.gateways]


def submit(client, *bodies):
    lines = ({"custom_id": str(at), "method": "POST", "url": CHAT, "body": body} for at, body in enumerate(bodies))
    file = client.files.create(file=("in.jsonl", "\n".join(map(json.dumps, lines)).encode()), purpose="batch")
    return client.batches.create(input_file_id=file.id, endpoint=CHAT, completion_window="24h").id


def ended(retrieve, name):
    return eventually(lambda: (job := retrieve(name)).status in ("completed", "failed") and job, 120)


def test_a_tenant_sees_and_defaults_to_its_own_models(fleet):
    front = fleet.gateways[0]
    for name, models in (("plain", ["base", "alias"]), ("tuned", ["sql"]), ("nothing", [])):
        assert [card.id for card in openai_client(front, f"sk-secret-{name}").models.list()] == models
        reply = front.http.post(CHAT, json={"messages": HI, "max_tokens": 1}, headers=bearer(name))
        assert (reply.status_code, reply.json().get("model")) == ((200, models[0]) if models else (404, None))
    assert front.http.post("/tokenize", json={"model": "quick", "prompt": "Hi"}).status_code == 200


_GENERATED = {"request_id": "r", "choices": [{"index": 0, "token_ids": [50], "finish_reason": "stop"}]}
ROUTES = {
    CHAT: {"messages": HI},
    f"{CHAT}/batch": {"messages": [HI]},
    f"{CHAT}/render": {"messages": HI},
    f"{CHAT}/derender": {"generate_response": _GENERATED},
    "/v1/completions": {"prompt": "Hi"},
    "/v1/completions/render": {"prompt": "Hi"},
    "/v1/completions/derender": {"generate_responses": [_GENERATED]},
    "/inference/v1/generate": {"token_ids": [50], "sampling_params": {}},
    "/v1/responses": {"input": "Hi", "background": True},
    "/v1/responses/input_tokens": {"input": "Hi"},
    "/v1/messages": {"messages": HI, "max_tokens": 1},
    "/v1/messages/count_tokens": {"messages": HI},
    "/v1/systemone": {"state": "Hi", "questions": {"q": {"type": "noul", "instructions": "Is it?"}}},
    "/tokenize": {"prompt": "Hi"},
    "/detokenize": {"tokens": [50]},
    **{path: {"input": "Hi"} for path in ("/v1/embeddings", "/pooling", "/classify")},
    "/score": {"text_1": "a", "text_2": "b"},
    "/rerank": {"query": "a", "documents": ["b"]},
}


@pytest.mark.parametrize(("tenant", "hidden"), [("plain", "quick"), ("plain", "sql"), ("tuned", "base")])
def test_no_route_tells_an_unlisted_model_from_one_that_is_not_served(fleet, tenant, hidden):
    http, headers = fleet.gateways[0].http, bearer(tenant)

    def refusals(model):
        replies = [http.post(path, json=body | {"model": model}, headers=headers) for path, body in ROUTES.items()]
        replies += [http.get(path + model, headers=headers) for path in ("/v1/models/", "/tokenizer_info?model=")]
        replies += [http.post("/v1/audio/transcriptions", data={"model": model}, files={"file": b"x"}, headers=headers)]
        assert [(reply.url.path, reply.text) for reply in replies if reply.status_code != 404] == []
        return {reply.json()["error"]["message"].replace(model, "X", 1) for reply in replies}

    listed = "base, alias" if tenant == "plain" else "sql"
    assert refusals(hidden) == refusals("absent") == {f"No model named 'X' is served. The models are: {listed}."}


def test_a_batch_keeps_to_the_list(fleet):
    client = openai_client(fleet.gateways[0], "sk-secret-plain")
    batch = submit(client, *({"model": model, "messages": HI, "max_tokens": 1} for model in ("base", "sql")))
    batch = ended(client.batches.retrieve, batch)
    assert (batch.request_counts.completed, batch.request_counts.failed) == (1, 1)
    assert client.files.content(batch.error_file_id).json()["response"]["status_code"] == 404


@pytest.mark.parametrize("fate", ["removed", "expired"])
def test_a_key_takes_its_work_with_it_at_every_gateway_and_no_other_keys(fleet, fate):
    """The worker is frozen meanwhile, so that nothing can end by itself."""
    old, new = ({"key": f"sk-secret-{fate}-{name}", "name": name} for name in ("old", "new"))
    terms = {"models": ["base"], "max_concurrent_requests": 20}
    fleet.write(**{fate: {"keys": [old, new], **terms}})
    eventually(lambda: all(taken(fleet, f"{fate}-old")))
    (first, second), long = fleet.gateways, {"model": "base", "max_tokens": 8000, "extra_body": ENDLESS}
    here, there, staying = *(openai_client(one, old["key"]) for one in fleet.gateways), openai_client(first, new["key"])
    response = {"model": "base", "input": "Hi", "max_output_tokens": 8000, "extra_body": ENDLESS}

    def load():
        return first.server_load() + second.server_load()

    with ThreadPoolExecutor() as pool, contextlib.ExitStack() as stack:
        chat = here.chat.completions.create(messages=HI, stream=True, **long)
        next(chat)
        fleet.worker.suspend()
        stack.callback(fleet.worker.resume)
        streams = [chat, there.completions.create(prompt="Hi", stream=True, **long)]
        claude = anthropic_client(second, old["key"]).messages.create(
            messages=HI, stream=True, model="base", max_tokens=9
        )
        responses = here.responses.create(stream=True, **response)
        background = there.responses.create(background=True, **response).id
        follower = here.responses.retrieve(background, stream=True)
        plain = pool.submit(there.chat.completions.create, messages=HI, **long)
        doomed, kept = (submit(client, {"messages": HI, "max_tokens": 2}) for client in (here, staying))
        spared = staying.chat.completions.create(model="base", messages=HI, max_tokens=2, stream=True)
        spared_background = staying.responses.create(model="base", input="Hi", background=True, max_output_tokens=16).id
        eventually(lambda: load() == 10)

        soon = (datetime.now(UTC) + timedelta(seconds=2)).isoformat()
        fleet.write(**{fate: {"keys": [new] if fate == "removed" else [old | {"expires": soon}, new], **terms}})
        with pytest.raises(openai.AuthenticationError, match="revoked or has expired"):
            plain.result()
        for stream in (*streams, responses, follower):
            with pytest.raises(openai.APIError, match="revoked or has expired"):
                list(stream)
        with pytest.raises(anthropic.APIStatusError, match="authentication_error"):
            list(claude)
        assert "revoked" in ended(staying.responses.retrieve, background).error.message
        assert [error.code for error in ended(staying.batches.retrieve, doomed).errors.data] == ["key_revoked"]
        assert (load(), taken(fleet, f"{fate}-old")) == (3, [False, False])
        charged = first.http.get("/v1/usage", params={"tenant": fate}).json()["data"]
        assert {row["key"] for row in charged if row["output_tokens"]} == {"old"}

    assert list(spared)[-1].choices[0].finish_reason
    assert ended(staying.batches.retrieve, kept).request_counts.completed == 1
    eventually(lambda: staying.responses.retrieve(spared_background).status in ("completed", "incomplete"))
    for gateway in fleet.gateways:
        assert f"Tenant {fate}: key old {fate}" in gateway.log
        assert f"key old of tenant {fate} has" in gateway.log


def test_a_revoked_keys_response_is_ended_by_the_gateway_that_takes_it_over(fleet):
    old, new = ({"key": f"sk-secret-orphaned-{name}", "name": name} for name in ("old", "new"))
    fleet.write(orphaned={"keys": [old, new]})
    eventually(lambda: all(taken(fleet, "orphaned-old")))
    (living, doomed), response = fleet.gateways, {"model": "base", "input": "Hi", "extra_body": ENDLESS}
    fleet.worker.suspend()
    try:
        background = openai_client(doomed, old["key"]).responses.create(background=True, **response).id
        doomed.kill()
        fleet.write(orphaned={"keys": [new]})
        assert "revoked" in ended(openai_client(living, new["key"]).responses.retrieve, background).error.message
    finally:
        fleet.worker.resume()
