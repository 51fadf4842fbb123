"""The OpenAPI document, and requests made from it. FUZZ_EXAMPLES=100 makes a longer run, with a new seed."""

import contextlib
import json
import os
import re
import shutil
from collections import Counter
from functools import partial

import hypothesis
import pytest
import requests
import schemathesis
from schemathesis.specs.openapi.checks import (
    content_type_conformance,
    response_schema_conformance,
    status_code_conformance,
)

from tests.support.pooling_models import save_tiny
from tests.support.processes import Tercet, eventually, strict_json

EXAMPLES = int(os.environ.get("FUZZ_EXAMPLES", 0))
KEY = {"Authorization": "Bearer key"}
CHECKS = [status_code_conformance, content_type_conformance, response_schema_conformance]
MESSAGES = [{"role": "user", "content": "Hello"}]
CHAT, COMPLETION = {"messages": MESSAGES, "max_tokens": 3}, {"prompt": "Hello", "max_tokens": 3}
GENERATED = {"request_id": "r", "choices": [{"index": 0, "token_ids": [5, 6]}]}
SOUND = {
    "/v1/chat/completions": CHAT,
    "/v1/chat/completions/batch": CHAT | {"messages": [MESSAGES]},
    "/v1/chat/completions/render": CHAT,
    "/v1/chat/completions/derender": {"generate_response": GENERATED, "chat_request": CHAT},
    "/v1/completions": COMPLETION,
    "/v1/completions/render": COMPLETION,
    "/v1/completions/derender": {"generate_responses": [GENERATED]},
    "/inference/v1/generate": {"token_ids": [5, 6], "sampling_params": {"max_tokens": 3}},
    **{path: {"input": "Hello", "max_output_tokens": 3} for path in ("/v1/responses", "/v1/responses/input_tokens")},
    **dict.fromkeys(("/v1/messages", "/v1/messages/count_tokens"), CHAT),
    "/tokenize": {"messages": MESSAGES},
    "/detokenize": {"tokens": [5]},
    "/v1/systemone": {"state": "Rain.", "questions": {"q": {"type": "noul"}}},
    "/v1/decisions": {"model": "quick", "input": "Rain.", "questions": [{"type": "predicate", "instructions": "Wet?"}]},
    **{path: {"input": "Tea"} for path in ("/v1/embeddings", "/pooling")},
    **{path: {"queries": "Tea", "documents": ["Gravel"]} for path in ("/score", "/v1/score")},
    **{path: {"query": "Tea", "documents": ["Gravel"]} for path in ("/rerank", "/v1/rerank", "/v2/rerank")},
    **({"/classify": {"input": "Tea"}} if EXAMPLES else {}),
}
"""A request that each route answers. A body made wholly at random nearly always breaks some rule."""
BODILESS = ["/health", "/ping", "/live", "/metrics", "/version", "/load", "/v1/models", "/v1/fleet", "/tokenizer_info"]
BODILESS += ["/v1/models/{model}", "/v1/usage", "/v1/keys"]
PATHS = list(dict.fromkeys([*SOUND, "/classify", "/v1/load_lora_adapter", "/v1/unload_lora_adapter", *BODILESS]))
STORED = [f"/v1/responses/{{response_id}}{end}" for end in ("", "/cancel", "/input_items")]
STORED += [f"/v1/files{end}" for end in ("", "/{file_id}", "/{file_id}/content")]
STORED += [f"/v1/batches{end}" for end in ("", "/{batch_id}", "/{batch_id}/cancel")]
PATHS += [*STORED, "/v1/audio/transcriptions", "/v1/audio/translations"]
PATHS += [f"/v1/fleet/{change}" for change in ("add_model", "remove_model", "set_weights")]
POOLERS = {"embedder": "AutoModel"} | ({"classifier": "AutoModelForSequenceClassification"} if EXAMPLES else {})


@pytest.fixture(scope="module")
def server(tmp_path_factory, quick_model, quick_render, quick_worker):
    folder, renders, workers = tmp_path_factory.mktemp("openapi"), [quick_render], [quick_worker]
    with contextlib.ExitStack() as stack:
        for name, auto_class in POOLERS.items():
            save_tiny(folder / name, "bert", auto_class, vocab_size=49152, num_labels=1)
            for file in ("tokenizer.json", "tokenizer_config.json"):
                shutil.copy(quick_model / file, folder / name)
            workers.append(stack.enter_context(Tercet(folder, "worker", name, "--num-threads", 1)))
            renders.append(stack.enter_context(Tercet(folder, "render", name)))
        render, worker = (",".join(process.address for process in group) for group in (renders, workers))
        flags = "--render", render, "--workers", worker, "--api-key", "key", "--enable-tokenizer-info-endpoint"
        gateway = stack.enter_context(Tercet(folder, "gateway", *flags)).healthy()
        gateway.http.headers.update(KEY)
        for process in renders + workers:
            process.ready()
        eventually(lambda: all(gateway.http.get(f"/health?model={name}").is_success for name in ["quick", *POOLERS]))
        yield gateway
        for process in [gateway, *renders[1:], *workers[1:]]:
            assert "Traceback" not in process.log, process.log


@pytest.fixture(scope="module")
def document(server):
    return server.http.get("/openapi.json").json()


@pytest.fixture(scope="module")
def schema(document):
    return schemathesis.openapi.from_dict(document)


def test_the_document_is_valid_and_declares_errors_and_keys(server, document, schema):
    schema.validate()
    assert sorted(document["paths"]) == sorted(PATHS)
    assert document["components"]["securitySchemes"] == {
        "bearer": {"type": "http", "scheme": "bearer"},
        "apiKey": {"type": "apiKey", "in": "header", "name": "x-api-key"},
    }
    assert document["security"] == [{"bearer": []}, {"apiKey": []}]
    assert "ValidationError" not in str(document)
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            assert "422" not in operation["responses"]
            if "requestBody" in operation:
                assert {"200", "400", "404", "408", "413", "429", "500", "501", "503"} <= operation["responses"].keys()
            guarded = server.http.request(method, path, headers={"Authorization": "Bearer no"}).status_code == 401
            assert guarded == ("401" in operation["responses"]) == (operation.get("security") != [])
    assert {"model", "stream"} <= document["components"]["schemas"]["GenerateRequest"]["properties"].keys()
    assert server.http.get("/openapi.json").json() == document


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/tokenize", "/v1/embeddings"])
@pytest.mark.parametrize("earlier", [[], MESSAGES])
def test_a_message_of_only_tool_calls_cannot_be_continued(server, path, earlier):
    call = {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "f"}}]}
    body = {"messages": [*earlier, call], "add_generation_prompt": False, "continue_final_message": True}
    error = server.http.post(path, json=body).json()["error"]
    assert (error["code"], error["param"]) == (400, "continue_final_message")


def affordable(value):
    """Without the requests that are sound, and would only take long."""
    if isinstance(value, list):
        return [affordable(item) for item in value]
    if not isinstance(value, dict):
        return value
    value = {name: affordable(item) for name, item in value.items()}
    for name, most in (("n", 16384), *((f"max_{kind}tokens", 8192) for kind in ("", "completion_", "output_"))):
        with contextlib.suppress(KeyError, TypeError, ValueError, OverflowError):
            value[name] = 3 if 3 < float(value[name]) <= most else value[name]
    return value


def is_large(limit):
    return isinstance(limit, int | float) and limit > 3


def graft(sound, generated, accepts):
    """Add the generated fields to a sound body one by one, and keep those that the server accepts."""
    for name, value in generated.items():
        if name == "sampling_params" and isinstance(value, dict):
            graft(sound[name], value, lambda params, outer=sound: accepts(outer | {"sampling_params": params}))
        elif value is not None and accepts(sound | {name: value}):
            sound = sound | {name: value}


def assert_no_server_error(path, body, response):
    """Returns whether the reply was a stream."""
    status, text = response.status_code, response.content.decode(errors="replace")
    unserved = status == 501 and ("which this route does not take" in text or "cannot serve decisions" in text)
    assert status < 500 or unserved, f"{path} {body!a}\n{text}"
    if text.startswith("data: "):
        *events, done, _ = text.split("\n\n")
        assert done == "data: [DONE]"
        assert all(strict_json(event[6:]).get("error", {}).get("code", 0) < 500 for event in events), (body, text)
    elif text.startswith("event: "):
        assert not re.search('"(server_error|api_error)"', text), (body, text)
    return text.startswith(("data: ", "event: "))


def with_short_reply(path, body):
    if isinstance(body, dict) and path in ("/v1/chat/completions", "/v1/chat/completions/batch"):
        body = body | {"max_tokens": body.get("max_tokens") or 3}
    elif isinstance(body, dict) and path in ("/v1/responses", "/v1/messages"):
        limit = "max_tokens" if path == "/v1/messages" else "max_output_tokens"
        body = body | ({limit: 3} if body.get(limit) is None or is_large(body[limit]) else {})
    elif isinstance(body, dict) and isinstance(params := body.get("sampling_params"), dict):
        body = body | {"sampling_params": params | {"max_tokens": params.get("max_tokens") or 3}}
    return affordable(body)


ODD = [None, True, -1, 2**64, 0.5, "", "a", [], [[]], [{}], ["a", 1], {}, {"type": []}]
PLAIN = {"string": "a", "integer": 1, "number": 1, "boolean": True, "null": None}


class Sweep:
    """Bodies that are sound but for one place, for every place that the document describes. Random bodies seldom
    reach a place that lies deep, since all on the way to it must be right."""

    def __init__(self, document):
        self.schemas, self.seen = document["components"]["schemas"], set()

    def resolved(self, schema):
        return self.schemas[schema["$ref"].rpartition("/")[2]] if "$ref" in schema else schema

    def plain(self, schema):
        """The simplest value that fits."""
        schema = self.resolved(schema)
        if "anyOf" in schema:
            return self.plain(schema["anyOf"][0])
        if "const" in schema:
            return schema["const"]
        if "enum" in schema:
            return "user" if "user" in schema["enum"] else schema["enum"][0]
        if schema.get("type") == "array":
            return [self.plain(schema["items"])] * schema.get("minItems", 1)
        if "properties" in schema:
            wanted = {*schema.get("required", ()), "type"}
            plain = {name: self.plain(field) for name, field in schema["properties"].items() if name in wanted}
            return plain | {"type": "text", "text": "a"} if plain.get("type") == "a" else plain  # a message's part
        return PLAIN.get(str(schema.get("type")), {})

    def values(self, schema, sound=None):
        """Of each branch, with odd values in each of their places. A field that several routes share is swept once."""
        schema = self.resolved(schema)
        for branch in schema.get("anyOf", ()):
            yield from self.values(branch, sound)
        yield from schema.get("enum") or ([] if "anyOf" in schema else [self.plain(schema)])
        if "items" in schema:
            first = sound[0] if isinstance(sound, list) and sound else None
            items = [*ODD, *self.values(schema["items"], first)]
            yield from ([item] for item in items)
            if "additionalProperties" in schema["items"]:  # the first of a prompt's logprobs is null
                yield from ([None, item] for item in items)
        if isinstance(each := schema.get("additionalProperties"), dict):
            yield from ({"1": value} for value in (*ODD, *self.values(each)))
        for name, field in schema.get("properties", {}).items():
            if (key := (name, json.dumps(field, sort_keys=True))) not in self.seen:
                self.seen.add(key)
                around = sound if isinstance(sound, dict) else self.plain(schema)
                yield from (around | {name: value} for value in (*ODD, *self.values(field, around.get(name))))


def test_no_odd_value_in_any_place_is_a_server_error(server, document):
    sweep, statuses, failures = Sweep(document), Counter(), []
    for path, sound in SOUND.items():
        schema = document["paths"][path]["post"]["requestBody"]["content"]["application/json"]["schema"]
        for body in {json.dumps(with_short_reply(path, body)): None for body in sweep.values(schema, sound)}:
            response = server.http.post(path, content=body, headers={"Content-Type": "application/json"})
            statuses[response.status_code] += 1
            try:
                assert_no_server_error(path, body, response)
            except AssertionError as failure:
                failures.append(str(failure).partition("\n")[0])
    print(dict(statuses))
    assert not failures, "\n".join(failures)
    assert statuses[200] >= 500, statuses


@pytest.mark.parametrize("path", PATHS)
def test_schemathesis_finds_no_server_error(server, schema, path):
    statuses = Counter()

    def send(case, body):
        if case.operation.body:
            case.body = with_short_reply(path, body)
        case.headers = KEY.copy()
        response = case.call(base_url=server.url, session=session, timeout=200)
        status = response.status_code
        statuses[status] += 1
        unknown_is_unready = status == 503 and path in ("/health", "/ping") and case.query.get("model") != "quick"
        if unknown_is_unready or not assert_no_server_error(path, case.body, response):
            case.validate_response(response, checks=CHECKS)
        return status == 200

    def fuzz(case):
        generated = case.body
        send(case, generated)
        if path in SOUND and isinstance(generated, dict):
            assert send(case, SOUND[path])
            graft(SOUND[path], generated, partial(send, case))

    settings = hypothesis.settings(
        max_examples=EXAMPLES or 4,
        derandomize=not EXAMPLES,
        phases=[hypothesis.Phase.generate],
        suppress_health_check=list(hypothesis.HealthCheck),
    )

    with requests.Session() as session:
        session.trust_env = False
        for operation in schema[path].values():
            for mode in schemathesis.GenerationMode if operation.body else [schemathesis.GenerationMode.POSITIVE]:
                settings(hypothesis.given(operation.as_strategy(mode))(fuzz))()
    print(path, dict(statuses))
    if path in SOUND:
        assert statuses[200] >= statuses.total() / 4, statuses
