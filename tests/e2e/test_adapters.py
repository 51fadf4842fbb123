"""LoRA over HTTP: the real model against PEFT, and a fleet of small workers that adapters come to and leave."""

import contextlib
import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.support.adapters import save_adapter
from tests.support.folders import edit_weights
from tests.support.hub import RETRY_AFTER_S, hub
from tests.support.models import CHAT_MODEL, prose, save_tiny_llama
from tests.support.processes import Tercet, eventually, free_port, serve
from tests.support.tokenizers import save_sentencepiece_style


def worst_error(reference, choice):
    prompt, output = choice["prompt_token_ids"], choice["token_ids"]
    expected = reference(torch.tensor([prompt + output])).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
    found = torch.tensor(choice["logprobs"]["token_logprobs"])
    return (expected[range(len(output)), output] - found).abs().max()


def complete(server, model, prompt="one two three", **fields):
    asked = {"max_tokens": 24, "ignore_eos": True, "seed": 1, "logprobs": 0, "return_token_ids": True}
    return server.complete(prompt, model=model, **asked | fields)


def test_two_adapters_and_the_base_model_match_peft(tmp_path, hf_model):
    references = {
        CHAT_MODEL: hf_model,
        "sql": save_adapter(hf_model, tmp_path / "sql", 1, strength=0.03),
        "law": save_adapter(hf_model, tmp_path / "law", 2, r=16, target_modules=["q_proj", "v_proj"]),
    }
    with serve(tmp_path, "--lora-modules", "sql=sql", json.dumps({"name": "law", "path": "./law"})) as server:
        server.ready()
        with ThreadPoolExecutor() as pool:
            replies = list(pool.map(lambda name: complete(server, name, prose(6)), references))
        for name, reply in zip(references, replies, strict=True):
            errors = {other: worst_error(reference, reply["choices"][0]) for other, reference in references.items()}
            assert errors.pop(name) < 0.02
            assert min(errors.values()) > 0.1
            assert (reply["model"], reply["usage"]["prompt_tokens_details"]["cached_tokens"]) == (name, 0)
        again = complete(server, "sql", prose(6))
        assert again["choices"] == replies[1]["choices"]
        assert again["usage"]["prompt_tokens_details"]["cached_tokens"] >= 64

        question = {"state": "It broke.", "questions": {"q": {"type": "noul", "instructions": "Is it a complaint?"}}}
        decisions = [server.post("/v1/systemone", model=name, **question) for name in references]
        assert [decision["model"] for decision in decisions] == list(references)
        assert len({decision["answers"]["q"]["noul"] for decision in decisions}) == 3

        cards = server.http.get("/v1/models").json()["data"]
        assert [(card["id"], card["root"], card["parent"], card["max_model_len"]) for card in cards[1:]] == [
            ("sql", "sql", CHAT_MODEL, None),
            ("law", "./law", CHAT_MODEL, None),
        ]
        refusal = server.http.post("/v1/unload_lora_adapter", json={"lora_name": "sql"})
        assert (refusal.status_code, refusal.json()["error"]["type"]) == (404, "Not Found")


class Fleet:
    """One render service and one worker, with an address for a second. Each worker has a gateway of its own too."""

    def __init__(self, folder, stack):
        self.folder, self.shelf, self._stack = folder, folder / "shelf", stack
        self.base = save_tiny_llama(folder / "tiny", vocab_size=len(save_sentencepiece_style(folder / "tiny")))
        self.references = {n: save_adapter(self.base, self.shelf / n, ord(n), strength=0.2) for n in "ab"}
        self.ports = free_port(), free_port()
        self.render, self.worker = self.start("render", "tiny"), self.start_worker(0)
        self.front = self.gateway(*self.ports).healthy()

    def start(self, *arguments, **options):
        return self._stack.enter_context(Tercet(self.folder, *arguments, **options))

    def start_worker(self, number, *flags):
        flags = "--lora-dir", self.shelf, "--lora-modules", "fixed=shelf/b", "--max-cpu-loras", 4, *flags
        environment = {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1", "HF_ENDPOINT": self.hub.url}
        return self.start("worker", "tiny", *flags, port=self.ports[number], environment=environment)

    def gateway(self, *ports):
        workers = ",".join(f"127.0.0.1:{port}" for port in ports)
        return self.start("gateway", "--render", self.render.address, "--workers", workers)

    def load(self, name, path, **more):
        return self.front.http.post("/v1/load_lora_adapter", json={"lora_name": name, "lora_path": str(path), **more})

    def unload(self, name):
        return self.front.http.post("/v1/unload_lora_adapter", json={"lora_name": name})

    def serves(self, gateway, name, as_adapter):
        if name not in names(gateway):
            return False
        return worst_error(self.references[as_adapter], complete(gateway, name)["choices"][0]) < 0.02


def names(gateway):
    return [card["id"] for card in gateway.http.get("/v1/models").json()["data"]]


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    with contextlib.ExitStack() as stack:
        Fleet.hub = stack.enter_context(hub({"acme/sql": folder / "shelf/a"}))
        yield Fleet(folder, stack)


def test_a_loaded_adapter_reaches_every_worker_and_outlives_its_source(fleet):
    shutil.copytree(fleet.shelf / "a", fleet.shelf / "draft")
    reply = fleet.load("live", "draft")
    assert (reply.status_code, reply.headers["content-type"][:10]) == (200, "text/plain")
    assert reply.text.startswith("Success")
    assert "live" in reply.text
    assert fleet.serves(fleet.front, "live", "a")

    shutil.rmtree(fleet.shelf / "draft")
    late = fleet.start_worker(1, "--tensor-parallel-size", 2)
    its_own = fleet.gateway(late.port).healthy()
    assert fleet.serves(its_own, "live", "a")
    fleet.front.wait_for(f"Worker {late.address}")

    before = complete(its_own, "live", max_tokens=400)["choices"][0]["token_ids"]
    running = its_own.stream(
        model="live", prompt="one two three", max_tokens=400, ignore_eos=True, seed=1, return_token_ids=True
    )
    events = [next(running)]
    fleet.front, front = fleet.gateway(fleet.worker.port).healthy(), fleet.front  # one that cannot reach the late one
    assert fleet.load("live", fleet.shelf / "b", load_inplace=True).status_code == 200
    assert fleet.serves(fleet.front, "live", "b")
    eventually(lambda: fleet.serves(its_own, "live", "b"))
    assert [token for event in [*events, *running] for token in event["choices"][0]["token_ids"]] == before

    fleet.front = front
    assert fleet.unload("live").text.startswith("Success")
    assert names(front) == ["tiny", "fixed"]
    eventually(lambda: "live" not in names(its_own))
    assert front.http.post("/v1/completions", json={"model": "live", "prompt": "one"}).status_code == 404
    assert sorted(path.name for path in (fleet.shelf / ".tercet").iterdir()) == ["lock", "manifest.json"]
    late.kill()


def test_an_adapter_from_the_hub(fleet):
    assert fleet.load("org/remote", "acme/sql").status_code == 200
    assert fleet.serves(fleet.front, "org/remote", "a")
    manifest = json.loads((fleet.shelf / ".tercet/manifest.json").read_text())
    assert (manifest["version"], manifest["models"]["tiny"]["org/remote"]["path"]) == (1, "acme/sql")
    assert fleet.unload("org/remote").status_code == 200


@pytest.mark.parametrize(("fault", "on"), [(429, ""), (429, "adapter_model"), (502, "")])
def test_an_unwell_hub_is_a_reason_to_try_again(fleet, monkeypatch, fault, on):
    monkeypatch.setattr(fleet.hub, "fault", fault)
    monkeypatch.setattr(fleet.hub, "fault_on", on)
    reply = fleet.load("later", "acme/sql")
    assert (reply.status_code, int(reply.headers["retry-after"])) == (503, RETRY_AFTER_S if fault == 429 else 10)
    assert f"the hub answers {fault}" in reply.json()["error"]["message"]


def test_an_unchanged_copy_of_the_embeddings_is_served_and_a_changed_one_is_not(fleet):
    fleet.references["a"].save_pretrained(folder := fleet.shelf / "with-tables", save_embedding_layers=True)
    assert fleet.load("tables", "with-tables").status_code == 200
    assert fleet.serves(fleet.front, "tables", "a")
    assert fleet.unload("tables").status_code == 200
    edit_weights(folder, lambda old: {name: 2 * tensor for name, tensor in old.items()}, "adapter_model.safetensors")
    assert "it changes the model's own lm_head.weight" in fleet.load("tables", "with-tables").json()["error"]["message"]


def test_refusals(fleet):
    shutil.copytree(fleet.shelf / "a", fleet.folder / "outside")
    (fleet.shelf / "link").symlink_to(fleet.folder / "outside")
    shutil.copytree(fleet.shelf / "a", fleet.shelf / "cut")
    (fleet.shelf / "cut/adapter_model.safetensors").write_bytes(b"\x10" * 100)
    assert [fleet.load(name, "a").status_code for name in ("one", "two", "three")] == [200] * 3
    invalid, missing = (400, "InvalidUserInput"), (404, "NotFoundError")
    replies = [
        *((fleet.load(name, "a"), invalid) for name in ("", "one", "tiny", "a,b", "a\nb", "four")),
        (fleet.load("fixed", "a", load_inplace=True), invalid),
        (fleet.load("new", "a", base_model="other"), invalid),
        *((fleet.unload(name), invalid) for name in ("", "fixed")),
        (fleet.unload("absent"), missing),
    ]
    assert [fleet.unload(name).status_code for name in ("one", "two", "three")] == [200] * 3
    replies += [(fleet.load("new", ""), invalid), (fleet.load("new", "cut"), (500, "InternalServerError"))]
    for path in ("absent", "acme/absent", "../outside", fleet.folder / "outside", "link", "a\0", "x" * 1000):
        replies.append((fleet.load("new", path), missing))
    for reply, (status, kind) in replies:
        error = reply.json()["error"]
        assert (reply.status_code, error["type"], error["param"]) == (status, kind, None), reply.request.content
    assert names(fleet.front) == ["tiny", "fixed"]


def test_a_damaged_manifest_changes_nothing(fleet):
    assert fleet.load("kept", "a").status_code == 200
    path = fleet.shelf / ".tercet/manifest.json"
    whole = path.read_text()
    path.write_text(newer := whole.replace('"version": 1', '"version": 2'))
    fleet.worker.wait_for("not a manifest of version 1")
    assert (fleet.load("other", "b").status_code, path.read_text()) == (500, newer)
    assert fleet.serves(fleet.front, "kept", "a")
    path.write_text(whole)
    assert fleet.unload("kept").status_code == 200
