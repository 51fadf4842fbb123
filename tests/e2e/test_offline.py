"""The `LLM` class, used as scripts for vLLM use it, against the HTTP server and transformers."""

import asyncio
import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import psutil
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from tercet import LLM, LoRARequest, SamplingParams, StructuredOutputsParams, TokensPrompt
from tests.support.adapters import save_adapter
from tests.support.media_families import FAMILIES
from tests.support.models import prose
from tests.support.pictures import data_url, encoded, noise
from tests.support.pooling_texts import save_with_tokenizer
from tests.support.processes import Process, alive, eventually, free_port

PROMPTS = ["Hello, my name is", "Café 龘 🦉", prose(3)]
CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Why is the sky blue?"}]
GREEDY = SamplingParams(temperature=0, max_tokens=6)


def processes_of(llm):
    host = psutil.Process(llm._server._process.pid)
    return [host, *host.children(recursive=True)]


def own_route(llm, path, **body):
    """Straight to the gateway that the object has started."""
    headers, method = {"X-Api-Key": llm._server.api_key}, "POST" if body else "GET"
    reply = httpx.request(method, llm._server.url + path, json=body or None, headers=headers, trust_env=False)
    return reply.raise_for_status().json()


@pytest.fixture(scope="module")
def llm(quick_model, tmp_path_factory):
    """Made among variables that are meant for a deployment."""
    missing, closed = tmp_path_factory.mktemp("offline") / "missing.yaml", f"127.0.0.1:{free_port()}"
    variables = {"TERCET_HOST": "0.0.0.0", "TERCET_PORT": "1", "TERCET_METRICS_PORT": free_port(), "VLLM_API_KEY": "k"}
    variables |= {"TERCET_TENANTS_FILE": missing, "TERCET_CONFIG": missing, "TERCET_REDIS_FAIL_CLOSED": "true"}
    variables |= {"TERCET_REDIS_URL": f"redis://{closed}", "HTTP_PROXY": f"http://{closed}", "NO_PROXY": ""}
    with contextlib.ExitStack() as stack:
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        for name, value in variables.items():
            patch.setenv(name, str(value))
        options = {"enable_lora": True, "enable_prompt_embeds": True, "max_num_seqs": 16, "num_threads": 1}
        made = stack.enter_context(LLM(model=quick_model, swap_space=4, dtype=torch.float16, seed=7, **options))
        made.generate("a", GREEDY)
        patch.undo()
        processes = processes_of(made)
        yield made
    assert not any(map(alive, processes))
    with pytest.raises(RuntimeError, match="closed"):
        made.generate("a")


def test_importing_the_package_imports_nothing_else():
    script = "import sys; before = set(sys.modules); import tercet; print(*set(sys.modules) - before)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["tercet"]


def test_it_listens_on_loopback_alone_and_for_its_own_key(llm):
    sockets = [one for process in processes_of(llm) for one in process.net_connections() if one.status == "LISTEN"]
    assert {one.laddr.ip.removeprefix("::ffff:") for one in sockets} == {"127.0.0.1"}
    assert len(sockets) == 3
    assert httpx.get(f"{llm._server.url}/v1/models", headers={"X-Api-Key": "k"}, trust_env=False).status_code == 401


def test_generate_gives_the_servers_bits(llm, quick_server, capsys):
    asked = {"temperature": 0.8, "top_p": 0.95, "n": 2, "seed": 3, "logprobs": 2, "prompt_logprobs": 1}
    outputs = llm.generate(PROMPTS, SamplingParams(**asked))
    assert "3/3" in capsys.readouterr().err
    for prompt, output in zip(PROMPTS, outputs, strict=True):
        choices = quick_server.complete(prompt, return_token_ids=True, **asked)["choices"]
        assert (output.prompt, output.prompt_token_ids) == (prompt, choices[0]["prompt_token_ids"])
        scores = [one and {str(key): vars_of(value) for key, value in one.items()} for one in output.prompt_logprobs]
        assert scores == choices[0]["prompt_logprobs"]
        for own, choice in zip(output.outputs, choices, strict=True):
            assert (own.index, own.text, own.token_ids) == (choice["index"], choice["text"], choice["token_ids"])
            assert (len(own.token_ids), own.finish_reason, own.stop_reason) == (16, "length", None)
            chosen = [position[token] for token, position in zip(own.token_ids, own.logprobs, strict=True)]
            assert [one.logprob for one in chosen] == choice["logprobs"]["token_logprobs"]
            assert [one.decoded_token for one in chosen] == choice["logprobs"]["tokens"]
            assert own.cumulative_logprob == pytest.approx(sum(choice["logprobs"]["token_logprobs"]))
            best = sorted(own.logprobs[0].values(), key=lambda one: -one.logprob)
            assert [one.rank for one in best[:2]] == [1, 2]


def vars_of(logprob):
    return {"logprob": logprob.logprob, "rank": logprob.rank, "decoded_token": logprob.decoded_token}


def test_prompts_of_every_kind_with_params_of_their_own(llm, quick_model):
    [whole] = llm.generate(PROMPTS[0], SamplingParams(seed=2, max_tokens=6), use_tqdm=False)
    ids, tokens, tokenizer = whole.prompt_token_ids, whole.outputs[0].token_ids, llm.get_tokenizer()
    assert ids == tokenizer.encode(PROMPTS[0])
    embeds = AutoModelForCausalLM.from_pretrained(quick_model).get_input_embeddings()(torch.tensor(ids))
    prompts = [TokensPrompt(prompt_token_ids=np.array(ids)), {"prompt": PROMPTS[0]}, ids, {"prompt_embeds": embeds}]
    word = tokenizer.decode(tokens[2])
    params = [
        SamplingParams(seed=2, stop_token_ids=[tokens[1]], max_tokens=None),
        SamplingParams(seed=2, stop=word, max_tokens=10**6),
        SamplingParams(seed=2, max_tokens=6, detokenize=False, logprobs=0),
        SamplingParams(seed=2, max_tokens=6, logprobs=2),
    ]
    by_id, by_text, silent, embedded = (one.outputs[0] for one in llm.generate(prompts, params))
    assert (by_id.token_ids, by_id.finish_reason, by_id.stop_reason) == (tokens[:2], "stop", tokens[1])
    assert (by_text.text, by_text.stop_reason) == (whole.outputs[0].text.partition(word)[0], word)
    assert (silent.text, silent.token_ids, list(silent.logprobs[0])) == ("", tokens, tokens[:1])
    assert (embedded.token_ids, [one.rank for one in embedded.logprobs[0].values()]) == (tokens, [None, 1, 2])
    [cut] = llm.generate(PROMPTS[0], GREEDY, tokenization_kwargs={"truncate_prompt_tokens": 2})
    assert cut.prompt_token_ids == ids[-2:]
    assert llm.generate([]) == []
    assert llm.get_default_sampling_params() == SamplingParams()


def test_chat_and_decide_give_the_servers_bits(llm, quick_server):
    held = SamplingParams(seed=1, structured_outputs=StructuredOutputsParams(choice=["Positive", "Negative"]))
    plain, chosen = llm.chat([CHAT, CHAT[1:]], [SamplingParams(seed=1, logit_bias={9: 2.0}), held])
    expected = quick_server.chat(CHAT, seed=1, max_tokens=16, logit_bias={9: 2.0})["choices"][0]["message"]["content"]
    assert plain.outputs[0].text == expected
    assert plain.prompt == llm.get_tokenizer().apply_chat_template(CHAT, tokenize=False, add_generation_prompt=True)
    reply = quick_server.chat(CHAT[1:], seed=1, guided_choice=["Positive", "Negative"])
    assert chosen.outputs[0].text == reply["choices"][0]["message"]["content"]
    assert llm.chat(CHAT[1:], chat_template="{{ messages[-1].content }}!")[0].prompt == "Why is the sky blue?!"
    tools = [{"type": "function", "function": {"name": "look_up", "parameters": {"type": "object"}}}]
    reply = quick_server.chat(CHAT, tools=tools, temperature=0, max_tokens=6, return_token_ids=True)
    [called] = llm.chat(CHAT, GREEDY, tools=tools)
    assert called.prompt_token_ids == reply["prompt_token_ids"]
    assert called.outputs[0].token_ids == reply["choices"][0]["token_ids"]

    question = {"type": "choice", "instructions": "Subject?", "criteria": {"price": None, "quality": None}}
    body = {"questions": {"q": question}, "average_orders": True}
    answers = [quick_server.post("/v1/systemone", state=state, **body)["answers"] for state in PROMPTS]
    assert llm.decide(state=PROMPTS[0], **body)["answers"] == answers[0]
    assert [one["answers"] for one in llm.decide([{"state": state} for state in PROMPTS], **body)] == answers


def test_an_adapter_from_any_folder_matches_peft(llm, quick_model, tmp_path):
    base = AutoModelForCausalLM.from_pretrained(quick_model, dtype=torch.float32)
    references = save_adapter(base, tmp_path, 1, strength=0.1), base
    request, params = LoRARequest("my adapter", 1, str(tmp_path)), SamplingParams(seed=1, logprobs=0)
    outputs = llm.generate(PROMPTS[:1] * 2, params, lora_request=[request, None])
    assert [one.lora_request for one in outputs] == [request, None]
    for reference, output in zip(references, outputs, strict=True):
        prompt, own = output.prompt_token_ids, output.outputs[0]
        logprobs = reference(torch.tensor([prompt + own.token_ids])).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
        assert own.cumulative_logprob == pytest.approx(logprobs[range(16), own.token_ids].sum().item(), abs=0.05)
    with pytest.raises(ValueError, match=r"'empty' cannot be loaded: .* has no adapter_config"):
        llm.generate("a", lora_request=LoRARequest("empty", 2, str(quick_model)))


def test_many_prompts_keep_their_order_and_the_seed_repeats_them(llm):
    prompts, params = [f"Item {number}" for number in range(300)], SamplingParams(max_tokens=1)
    state = llm._seeds.getstate()
    outputs = llm.generate(prompts, params)
    assert [llm.get_tokenizer().decode(one.prompt_token_ids) for one in outputs] == prompts
    llm._seeds.setstate(state)
    again = llm.generate(prompts[:40], params) + llm.generate(prompts[:1] * 8, params)
    assert [one.outputs for one in again[:40]] == [one.outputs for one in outputs[:40]]
    assert len({one.outputs[0].text for one in again[40:]}) > 1


def test_mistakes_are_exceptions_that_name_their_cause(llm):
    for call, cause in [
        (lambda: llm.generate(["a"] * 299 + ["a " * 9000], GREEDY), r"^prompts\[299\]: .*prompt is too long"),
        (lambda: llm.generate("a", SamplingParams(top_p=2)), "top_p is 2"),
        (lambda: llm.generate(["a", "b"], [GREEDY]), "sampling_params has 1 items for 2 prompts"),
        (lambda: llm.generate({"prompt": "a", "encoder_prompt": "b"}), "encoder_prompt"),
        (lambda: llm.generate("a", tokenization_kwargs={"stride": 2}), "stride"),
        (lambda: llm.embed("a"), "served for the task generate"),
        (lambda: SamplingParams(logits_processors=[print]), "logits_processors"),
        (lambda: SamplingParams(temperature=float("nan")), "temperature"),
    ]:
        with pytest.raises(ValueError, match=cause):
            call()


def test_it_works_in_threads_and_in_a_running_loop(llm):
    async def cell():
        return llm.generate(PROMPTS, GREEDY)

    with ThreadPoolExecutor() as pool:
        apart = list(pool.map(lambda prompt: llm.generate(prompt, GREEDY)[0].outputs, PROMPTS))
    assert [one.outputs for one in asyncio.run(cell())] == apart


def test_ctrl_c_aborts_a_call_and_the_object_goes_on(llm):
    def interrupt():
        eventually(lambda: own_route(llm, "/load")["server_load"] >= 32)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=interrupt, daemon=True).start()
    with pytest.raises(KeyboardInterrupt):
        llm.generate(["a"] * 100, SamplingParams(max_tokens=None, ignore_eos=True))
    signal.signal(signal.SIGINT, previous)
    eventually(lambda: own_route(llm, "/load")["server_load"] == 0)
    assert len(llm.generate("a", GREEDY)[0].outputs[0].token_ids) == 6


@pytest.mark.parametrize(
    ("keywords", "cause"),
    [
        ({"max_model_length": 8}, "no flag max_model_length: try max_model_len"),
        ({"cpu_offload_gb": 4}, "cpu_offload_gb is refused"),
        ({"host": "0.0.0.0"}, "host is for `tercet serve`"),
        ({"block_size": 24, "kernels": "cpu"}, "block_size"),  # which only the worker finds
    ],
)
def test_a_start_that_fails_raises_its_cause(quick_model, keywords, cause):
    before = psutil.Process().children(recursive=True)
    with pytest.raises(ValueError, match=cause):
        LLM(quick_model, **keywords)
    assert set(psutil.Process().children(recursive=True)) <= set(before)


def test_images_as_pil_objects(tmp_path):
    FAMILIES["qwen3_vl"](tmp_path)
    image, text = noise(24, 16), 'Say "{{ é }}"\\\n'

    def asking(part):
        return [{"role": "user", "content": [part, {"type": "text", "text": text}]}]

    llm = LLM(tmp_path, limit_mm_per_prompt={"image": 1}, num_threads=1)
    url = {"type": "image_url", "image_url": {"url": data_url(encoded(image))}}
    asked = {"temperature": 0, "max_tokens": 6, "return_token_ids": True, "logprobs": True}
    reply = own_route(llm, "/v1/chat/completions", messages=asking(url), **asked)
    prompt = llm.get_tokenizer().apply_chat_template(
        asking({"type": "image"}), tokenize=False, add_generation_prompt=True
    )
    params = SamplingParams(temperature=0, max_tokens=6, logprobs=0)
    outputs = llm.chat(asking({"type": "image_pil", "image_pil": image}), params)
    outputs += llm.generate({"prompt": prompt, "multi_modal_data": {"image": image}}, params)
    [choice] = reply["choices"]
    for output in outputs:
        assert output.prompt_token_ids == reply["prompt_token_ids"]
        assert (output.outputs[0].text, output.outputs[0].token_ids) == (
            choice["message"]["content"],
            choice["token_ids"],
        )
        assert (
            output.outputs[0].logprobs[0][choice["token_ids"][0]].logprob == choice["logprobs"]["content"][0]["logprob"]
        )
    with pytest.raises(ValueError, match="image"):
        llm.generate({"prompt": "No marker", "multi_modal_data": {"image": image}})
    processes = processes_of(llm)
    del llm
    assert not any(map(alive, processes))


SCRIPT = """
import json, os, sys, time
from tercet import LLM, PoolingParams

embedder = LLM(model=sys.argv[1], runner="pooling", num_threads=1)
classifier = LLM(model=sys.argv[2], runner="pooling", enforce_eager=True, num_threads=1)
texts = json.loads(sys.argv[3])
found = {
    "embed": [one.outputs.embedding for one in embedder.embed(texts, use_tqdm=False)],
    "classify": [one.outputs.probs for one in classifier.classify(texts, use_tqdm=False)],
    "score": [one.outputs.score for one in classifier.score(texts[0], texts, use_tqdm=False)],
    "cosine": [one.outputs.score for one in embedder.score(texts[:1], texts, use_tqdm=False)],
}
raw = classifier.encode(texts[0], PoolingParams(use_activation=False), pooling_task="classify", use_tqdm=False)
found["logit"] = raw[0].outputs.data.item()
if not (child := os.fork()):
    sys.exit(embedder.embed(texts[0], use_tqdm=False)[0].outputs.embedding != found["embed"][0])
found["child"] = os.waitpid(child, 0)[1], embedder.embed(texts[0], use_tqdm=False)[0].outputs.hidden_size
if not (found.setdefault("lingers", os.fork())):
    time.sleep(600)
print(json.dumps(found), flush=True)
time.sleep(600)
"""


def test_a_script_with_two_pooling_models_that_forks_and_is_killed(tmp_path):
    embedder = save_with_tokenizer(tmp_path / "embedder", "bert", None)
    classifier = save_with_tokenizer(tmp_path / "classifier", "bert", None, "AutoModelForSequenceClassification")
    texts = [prose(1, seed) for seed in range(70)]
    (tmp_path / "script.py").write_text(SCRIPT)
    with Process([sys.executable, "script.py", embedder, classifier, json.dumps(texts)], tmp_path, "script") as script:
        found = json.loads(script.wait_for("}\n").log)  # and so nothing else was logged
        servers = [process for process in script.descendants() if process.pid != found["lingers"]]
        assert len(servers) >= 8
        try:
            script.popen.kill()
            eventually(lambda: not any(map(alive, servers)), 60)
        finally:
            os.kill(found["lingers"], signal.SIGKILL)

    tokenizer = AutoTokenizer.from_pretrained(classifier)
    model = AutoModelForSequenceClassification.from_pretrained(classifier).requires_grad_(False)
    alone = model(**tokenizer(texts, padding=True, return_tensors="pt")).logits
    paired = model(**tokenizer(texts[:1] * 70, texts, padding=True, return_tensors="pt")).logits
    assert np.allclose(found["classify"], alone.sigmoid(), atol=1e-3)
    assert np.allclose(found["score"], paired.sigmoid()[:, 0], atol=1e-3)
    assert found["logit"] == pytest.approx(alone[0].item(), abs=1e-2)
    vectors = np.array(found["embed"])
    assert np.allclose(found["cosine"], vectors @ vectors[0], atol=1e-5)
    assert found["child"] == [0, model.config.hidden_size]
