"""`make compare-commits BASE=COMMIT`: this checkout and that commit give the same replies, bit for bit.

It is the proof that a refactor changed no answer. Both serve the same folders, side by side, in this environment.
"""

import contextlib
import os
import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest

from tests.support.adapters import save_adapter
from tests.support.families import FAMILIES
from tests.support.folders import tiny_model
from tests.support.models import CHAT_MODEL
from tests.support.pictures import VISION_MODEL, data_url, disc
from tests.support.pooling_models import prompts, save_tiny
from tests.support.processes import Tercet, free_port
from tests.support.tools import TEMPLATE

ROOT = Path(__file__).parents[1]
TEXT = "The tide comes in and the tide goes out. " * 6 + "The tide"  # it repeats, so that n-grams are proposed
SAMPLED = {"seed": 7, "temperature": 0.8, "top_p": 0.9, "top_k": 40, "repetition_penalty": 1.1, "n": 2}
_RANDOM = re.compile(r'"(\w*id|created|created_at|completed_at)": ?("[^"]*"|\d{10})')


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    archive = subprocess.check_output(["git", "archive", os.environ["BASE"], "shared", "services"], cwd=ROOT)
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    return folder


@pytest.fixture
def both(tmp_path, base):
    """Starts a model's three services from each tree, and returns the two gateways."""

    def start_tree(root, model, flags):
        path = os.pathsep.join(map(str, [root / "shared", *root.glob("services/*")]))

        def start(command, *arguments):
            process = Tercet(tmp_path, command, *arguments, *flags.get(command, ()), environment={"PYTHONPATH": path})
            return stack.enter_context(process)

        served, port = (model, "--served-model-name", "model"), free_port()
        render = start("render", *served)
        worker = start("worker", *served, "--kv-cache-memory-bytes", 1 << 28, "--http-port", port)
        gateway = start("gateway", "--render", render.address, "--workers", worker.address)
        gateway.services, gateway.worker_url = (render, worker, gateway), f"http://127.0.0.1:{port}"
        return gateway

    def start(model, **flags):
        gateways = [start_tree(root, model, flags) for root in (base, ROOT)]
        for gateway in gateways:
            for service in gateway.services:
                service.ready()
        return [gateway.healthy() for gateway in gateways]

    with contextlib.ExitStack() as stack:
        yield start


def assert_same(servers, path, status=200, **body):
    """Compares the text, so every digit of every logprob counts. Only ids and times may differ."""
    with ThreadPoolExecutor() as pool:
        before, after = pool.map(lambda server: server.http.post(path, json={"model": "model"} | body), servers)
    assert (before.status_code, after.status_code) == (status, status), (before.text, after.text)
    assert _RANDOM.sub("", after.text) == _RANDOM.sub("", before.text)


def assert_same_completions(servers, model="model"):
    asked = {"model": model, "prompt": TEXT, "max_tokens": 24, "logprobs": 5, "ignore_eos": True}
    assert_same(servers, "/v1/completions", **asked, temperature=0, prompt_logprobs=2)
    assert_same(servers, "/v1/completions", **asked, **SAMPLED)
    assert_same(servers, "/v1/completions", **asked, temperature=0, allowed_token_ids=[504, 1000])  # these repeat


def assert_both_speculated(servers):
    """A step's choice of draft tokens depends on which sequences have arrived, so the counts may differ."""
    for server in servers:
        metrics = httpx.get(f"{server.worker_url}/metrics", trust_env=False).text
        assert re.search(r"^tercet:worker_accepted_tokens_total\S* [1-9]", metrics, re.MULTILINE)


ADAPTED_FAMILIES = "llama", "llama_yarn", "mistral", "qwen2", "qwen3", "phi3", "gemma3_text", "gemma3"


def with_tokenizer(folder, chat_folder):
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(chat_folder / name, folder)
    return folder


@pytest.mark.parametrize("family", [*ADAPTED_FAMILIES, "mistral3", "llava"])
def test_a_family_with_an_adapter_and_ngram_speculation(both, tmp_path, chat_folder, family):
    if family in FAMILIES:
        model = FAMILIES[family](tmp_path / "model", vocab_size=49152)
    else:
        (model := tiny_model(family, tied=False)).resize_token_embeddings(49152)
        model.save_pretrained(tmp_path / "model")
    modules = r"(?!.*vision).*layers\.\d+\.(self_attn|mlp)\.\w+_proj"
    save_adapter(model, tmp_path / "adapter", 1, target_modules=modules)
    servers = both(
        with_tokenizer(tmp_path / "model", chat_folder), worker=["--lora-modules", f"tuned={tmp_path}/adapter"]
    )
    assert_same_completions(servers)
    assert_same_completions(servers, "tuned")
    assert_both_speculated(servers)


@pytest.mark.parametrize("flags", ["--quantization int8", "--tensor-parallel-size 2", "--kernels reference"])
def test_another_way_to_run(both, tmp_path, chat_folder, flags):
    FAMILIES["llama_yarn"](tmp_path / "model", vocab_size=49152)
    assert_same_completions(both(with_tokenizer(tmp_path / "model", chat_folder), worker=flags.split()))


def test_a_draft_model(both):
    servers = both("HuggingFaceTB/SmolLM2-360M-Instruct", worker=["--speculative-config.model", CHAT_MODEL])
    assert_same_completions(servers)
    assert_both_speculated(servers)


def test_a_model_that_runs_through_transformers(both):
    assert_same_completions(both("openai-community/gpt2"))


def test_an_image(both):
    servers = both(VISION_MODEL, render=["--mm-processor-kwargs", '{"do_image_splitting": false}'])
    content = [{"type": "image_url", "image_url": {"url": data_url(disc("green"))}}, {"type": "text", "text": "Hi"}]
    chat = {"messages": [{"role": "user", "content": content}], "max_tokens": 16, "logprobs": True, "top_logprobs": 5}
    assert_same(servers, "/v1/chat/completions", **chat, **SAMPLED)


@pytest.mark.parametrize("family", ["bert", "roberta", "xlm-roberta", "camembert", "distilbert", "qwen3"])
def test_a_classifier(both, tmp_path, chat_folder, family):
    save_tiny(tmp_path / "model", family, "AutoModelForSequenceClassification", vocab_size=49152)
    assert_same(both(with_tokenizer(tmp_path / "model", chat_folder)), "/classify", input=prompts(5, 40, 70))


def test_embeddings(both):
    servers = both("sentence-transformers/all-MiniLM-L6-v2")
    assert_same(servers, "/v1/embeddings", input=[TEXT, "Low water"])
    assert_same(servers, "/rerank", query="tides", documents=[TEXT, "Low water"])


def test_every_dialect(both):
    servers = both(CHAT_MODEL, render=["--chat-template", TEMPLATE])
    messages = [{"role": "user", "content": "When is high tide?"}]
    schema = {"type": "object", "properties": {"hour": {"enum": [6, 18]}}, "additionalProperties": False}
    tools = [{"type": "function", "function": {"name": "tide", "parameters": schema}}]
    chat = {"messages": messages, "max_tokens": 24, "logprobs": True, "top_logprobs": 2, "seed": 3}
    assert_same(servers, "/v1/chat/completions", **chat)
    assert_same(servers, "/v1/chat/completions", **chat, tools=tools, tool_choice="required")
    assert_same(servers, "/v1/chat/completions", **chat, structured_outputs={"json": schema})
    assert_same(servers, "/v1/chat/completions/render", **chat)
    assert_same(servers, "/v1/chat/completions", 400, **chat, top_p=2)
    assert_same(servers, "/v1/responses", input=messages, max_output_tokens=24, temperature=0)
    assert_same(servers, "/v1/messages", messages=messages, max_tokens=24, temperature=0)
    assert_same(servers, "/v1/messages", 400, messages=messages)
    assert_same(servers, "/tokenize", messages=messages)
