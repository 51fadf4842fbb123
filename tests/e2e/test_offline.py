"""The `LLM` class, used as scripts for vLLM use it, against the HTTP server and transformers."""

import asyncio
import base64
import contextlib
import copy
import dataclasses
import io
import json
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import av
import httpx
import numpy as np
import psutil
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from tercet import (
    LLM,
    BeamSearchParams,
    EngineArgs,
    FlexibleArgumentParser,
    LoRARequest,
    SamplingParams,
    StructuredOutputsParams,
    TokensPrompt,
    load_chat_template,
    print_embeddings,
)
from tercet.offline import media, model_files
from tests.support.adapters import save_adapter
from tests.support.media_families import FAMILIES
from tests.support.models import prose
from tests.support.pictures import data_url, encoded, noise
from tests.support.pooling_texts import save_with_tokenizer
from tests.support.processes import Process, alive, eventually, free_port
from tests.support.recordings import RATE, media_url, moving_square, read_samples, tone, video_file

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
        arguments = EngineArgs(model=quick_model, swap_space=4, dtype=torch.float16, seed=7, **options)
        made = stack.enter_context(LLM.from_engine_args(arguments))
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


def test_a_scripts_parser_gathers_the_keywords(capsys):
    parser = FlexibleArgumentParser()
    parser.add_argument("--num-workers", default="earlier")
    assert EngineArgs.add_cli_args(parser) is parser
    parser.add_argument_group("Own").add_argument("--chat-template", dest="later")
    parser.add_argument("--out_file")
    parser.set_defaults(model="some/model", enforce_eager=True)
    words = (
        "--max_model_len 512 -tp 2 --revision 1e3 --no-enable-prefix-caching --hf-overrides.a_b.c=0.5 --swap-space 4"
    )
    args = parser.parse_args([*words.split(), "--allowed-media-domains", "a", "b", "--chat-template=t", "--out_file=f"])
    expected = {"model": "some/model", "enforce_eager": True, "max_model_len": 512, "tensor_parallel_size": 2}
    expected |= {"revision": "1e3", "enable_prefix_caching": False, "hf_overrides": {"a_b": {"c": 0.5}}, "seed": 0}
    expected |= {"swap_space": 4, "allowed_media_domains": ["a", "b"], "num_workers": "earlier"}
    assert (args.later, args.out_file) == ("t", "f")
    gathered = dataclasses.asdict(EngineArgs.from_cli_args(args))
    assert {name: value for name, value in gathered.items() if value is not None} == expected
    assert "--max-model-len" in parser.format_help()
    for flag in ("--config", "--host"):
        with pytest.raises(SystemExit):
            parser.parse_args([flag, "x"])
        assert flag in capsys.readouterr().err.splitlines()[-1]


def test_the_helpers_that_examples_import(tmp_path, capsys):
    (tmp_path / "template").write_text("{{ messages }}")
    assert load_chat_template(str(tmp_path / "template")) == load_chat_template("{{ messages }}") == "{{ messages }}"
    with pytest.raises(ValueError, match="missing cannot be read"):
        load_chat_template(tmp_path / "missing")
    print_embeddings([0.5] * 9)
    assert capsys.readouterr().out == "Embeddings: [0.5, 0.5, 0.5, 0.5, ...] (size=9)\n"


def test_the_default_limit_comes_from_the_chosen_generation_config(tmp_path):
    def limit(source, **overrides):
        settings = {"model": str(tmp_path), "revision": None, "download_dir": None, "hf_overrides": {}}
        return model_files.max_new_tokens(
            settings | {"generation_config": source, "override_generation_config": overrides}
        )

    (tmp_path / "config.json").write_text('{"max_new_tokens": 30}')
    assert limit("auto") == 30
    (tmp_path / "generation_config.json").write_text('{"max_new_tokens": 40}')
    assert (limit("auto"), limit(str(tmp_path)), limit("vllm")) == (40, 40, None)
    assert (limit("vllm", max_new_tokens=5), limit("auto", max_new_tokens=None)) == (5, None)


def test_a_recording_is_sent_with_its_samples_unchanged():
    samples = tone(0.1)
    for given in (samples, torch.tensor(samples).expand(2, -1), np.stack([samples] * 2, 1)):
        [part] = media.as_chat({"prompt": "", "multi_modal_data": {"audio": (given, RATE)}})["messages"][0]["content"]
        content = base64.b64decode(media.data_url(part["audio_url"]["url"]).partition(",")[2])
        assert np.array_equal(read_samples(content), samples)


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


def test_an_echoed_prompt_has_its_ranks_beside_token_ids(quick_server):
    asked = {"echo": True, "logprobs": 1, "prompt_logprobs": 1, "return_tokens_as_token_ids": True, "max_tokens": 1}
    [choice] = quick_server.complete(PROMPTS[0], **asked)["choices"]
    ranks = [one and {f"token_id:{key}": one[key]["rank"] for key in one} for one in choice["prompt_logprobs"]]
    assert choice["logprobs"]["top_ranks"][:-1] == ranks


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
        SamplingParams(seed=2, stop=word, max_tokens=10**6, logprobs=1),
        SamplingParams(seed=2, max_tokens=6, detokenize=False, logprobs=0),
        SamplingParams(seed=2, max_tokens=6, logprobs=2),
    ]
    by_id, by_text, silent, embedded = (one.outputs[0] for one in llm.generate(prompts, params))
    assert (by_id.token_ids, by_id.finish_reason, by_id.stop_reason) == (tokens[:2], "stop", tokens[1])
    assert (by_text.text, by_text.stop_reason) == (whole.outputs[0].text.partition(word)[0], word)
    assert (silent.text, silent.token_ids, list(silent.logprobs[0])) == ("", tokens, tokens[:1])
    rank = silent.logprobs[0][tokens[0]].rank
    assert (embedded.token_ids, [one.rank for one in embedded.logprobs[0].values()]) == (tokens, [rank, 1, 2])
    assert by_text.logprobs[0][tokens[0]].rank == rank > 2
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


def test_beam_search_finds_what_transformers_does(llm, quick_model, monkeypatch):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(quick_model, dtype=torch.float32), llm.get_tokenizer()
    outputs = llm.beam_search([{"prompt": prompt} for prompt in PROMPTS[:2]], BeamSearchParams(3, 4))
    for prompt, output in zip(PROMPTS[:2], outputs, strict=True):
        options = {"num_beams": 3, "num_return_sequences": 3, "max_new_tokens": 4, "length_penalty": 0.0}
        ids = torch.tensor([tokenizer.encode(prompt)])
        expected = model.generate(ids, return_dict_in_generate=True, output_scores=True, **options)
        assert [beam.tokens for beam in output.sequences] == expected.sequences.tolist()
        assert np.allclose([beam.cum_logprob for beam in output.sequences], expected.sequences_scores, atol=0.02)
        assert [beam.text for beam in output.sequences] == tokenizer.batch_decode(expected.sequences)

    best = outputs[0].sequences[0].tokens
    ending = copy.deepcopy(tokenizer)
    ending.eos_token = tokenizer.convert_ids_to_tokens(best[-4])
    monkeypatch.setattr(llm, "_tokenizer", ending)
    [short], [whole], [long] = (
        llm.beam_search(PROMPTS[0], BeamSearchParams(3, 4, **options))
        for options in ({}, {"ignore_eos": True}, {"length_penalty": 20})
    )
    assert (short.sequences[0].tokens, short.sequences[0].finish_reason) == (best[:-3], "stop")
    assert {(len(beam.tokens), beam.finish_reason) for beam in whole.sequences} == {(len(best), "length")}
    assert len(long.sequences[0].tokens) == len(best)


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
    def with_media(**data):
        llm.generate({"prompt": "a", "multi_modal_data": data})

    frames = np.zeros((3, 8, 8, 3), np.uint8)
    with pytest.raises(AttributeError, match="sleep is not supported"):
        llm.sleep()
    for call, cause in [
        (lambda: llm.generate(["a"] * 299 + ["a " * 9000], GREEDY), r"^prompts\[299\]: .*prompt is too long"),
        (lambda: llm.generate("a", SamplingParams(top_p=2)), "top_p is 2"),
        (lambda: llm.generate(["a", "b"], [GREEDY]), "sampling_params has 1 items for 2 prompts"),
        (lambda: llm.generate({"prompt": "a", "encoder_prompt": "b"}), "encoder_prompt"),
        (lambda: llm.generate("a", tokenization_kwargs={"stride": 2}), "stride"),
        (lambda: llm.beam_search("a", BeamSearchParams(11, 1)), "over 10 needs .* max_logprobs"),
        (lambda: BeamSearchParams(2, 1, structured_outputs=StructuredOutputsParams(regex="a")), "structured_outputs"),
        (lambda: llm.chat([{"role": "user", "content": [{"image_embeds": torch.ones(1)}]}]), "image_embeds"),
        (lambda: with_media(image=torch.ones(1, 4, 8)), "Embeddings are not supported"),
        (lambda: with_media(image=[None]), "multi_modal_uuids"),
        (lambda: with_media(video=frames), "fps"),
        (lambda: with_media(video=(frames, {"fps": 9, "frames_indices": [0, 2, 5]})), "evenly spaced"),
        (lambda: with_media(audio=(np.ones(9, np.int16), RATE)), "floats"),
        (lambda: with_media(depth="a"), "depth"),
        (lambda: llm.beam_search("a", BeamSearchParams(2, 1), concurrency_limit=0), "concurrency_limit"),
        (lambda: llm.reward("a"), "served for the task generate"),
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


def check_video(llm, params):
    def watch(video, **options):
        prompt = {"prompt": "<|vision_start|><|video_pad|><|vision_end|>", "multi_modal_data": {"video": video}}
        [output] = llm.generate(prompt, params, mm_processor_kwargs=options)
        return output.prompt_token_ids, output.outputs

    file = video_file(moving_square(21, 24, 16), fps=10)
    with av.open(io.BytesIO(file)) as container:
        frames = np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode()])
    whole = watch(media_url(file))
    assert watch((frames, {"fps": 10, "do_sample_frames": True})) == whole
    chosen = torch.tensor(frames[::4]).permute(0, 3, 1, 2), {"fps": 10, "frames_indices": range(0, 21, 4)}
    assert watch(chosen) == watch(media_url(file), num_frames=6) != whole


def test_images_and_video_as_objects(tmp_path):
    FAMILIES["qwen3_vl"](tmp_path)
    image, text = noise(24, 16), 'Say "{{ é }}"\\\n'

    def asking(part):
        return [{"role": "user", "content": [part, {"type": "text", "text": text}]}]

    llm = LLM(
        tmp_path, limit_mm_per_prompt={"image": 1}, override_generation_config={"max_new_tokens": 3}, num_threads=1
    )
    assert llm.get_default_sampling_params().max_tokens == 3
    url = {"type": "image_url", "image_url": {"url": data_url(encoded(image))}}
    asked = {"temperature": 0, "max_tokens": 3, "return_token_ids": True, "logprobs": True}
    reply = own_route(llm, "/v1/chat/completions", messages=asking(url), **asked)
    prompt = llm.get_tokenizer().apply_chat_template(
        asking({"type": "image"}), tokenize=False, add_generation_prompt=True
    )
    params = SamplingParams(temperature=0, max_tokens=6, logprobs=0)
    outputs = llm.chat(asking({"type": "image_pil", "image_pil": image}), params)
    outputs += llm.generate({"prompt": prompt, "multi_modal_data": {"image": image}}, params)
    as_array = {"multi_modal_data": {"image": [np.asarray(image)]}, "multi_modal_uuids": {"image": ["noise"]}}
    outputs += llm.generate({"prompt": prompt} | as_array, params)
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
    check_video(llm, params)
    processes = processes_of(llm)
    del llm
    assert not any(map(alive, processes))


SCRIPT = """
import json, os, sys, time
import httpx
from tercet import LLM, PoolerConfig, PoolingParams

embedder = LLM(model=sys.argv[1], runner="pooling", pooler_config=PoolerConfig(task="embed"), num_threads=1)
classifier = LLM(model=sys.argv[2], runner="pooling", enforce_eager=True, num_threads=1)
texts = json.loads(sys.argv[3])
results = {
    "embed": embedder.embed(texts, use_tqdm=False),
    "classify": classifier.classify(texts, use_tqdm=False),
    "score": classifier.score(texts[0], texts, use_tqdm=False),
    "cosine": embedder.score(texts[:1], texts, use_tqdm=False),
}
found = {name: [[*vars(one.outputs).values()][0] for one in outputs] for name, outputs in results.items()}
found["ids"] = {name: [one.prompt_token_ids for one in outputs] for name, outputs in results.items()}

def served(llm, path, key, **body):
    headers = {"X-Api-Key": llm._server.api_key}
    reply = httpx.post(llm._server.url + path, json=body, headers=headers, trust_env=False, timeout=60)
    return [one[key] for one in reply.json()["data"]]

found["refused"] = httpx.post(
    embedder._server.url + "/pooling",
    json={"input": "a", "encoding_format": "bytes", "return_token_ids": True},
    headers={"X-Api-Key": embedder._server.api_key},
    trust_env=False,
).json()["error"]["param"]
found["served"] = {
    "embed": served(embedder, "/v1/embeddings", "embedding", input=texts),
    "classify": served(classifier, "/classify", "probs", input=texts),
    "score": served(classifier, "/score", "score", queries=texts[0], documents=texts),
    "cosine": served(embedder, "/score", "score", queries=texts[0], documents=texts),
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
    for name, values in found["served"].items():
        assert np.array_equal(np.float32(found[name]), np.float32(values))
    ids, pairs = tokenizer(texts).input_ids, tokenizer(texts[:1] * 70, texts).input_ids
    own = AutoTokenizer.from_pretrained(embedder)(texts).input_ids
    assert found["ids"] == {"embed": own, "classify": ids, "score": pairs, "cosine": [own[0] + one for one in own]}
    model = AutoModelForSequenceClassification.from_pretrained(classifier).requires_grad_(False)
    alone = model(**tokenizer(texts, padding=True, return_tensors="pt")).logits
    paired = model(**tokenizer(texts[:1] * 70, texts, padding=True, return_tensors="pt")).logits
    assert np.allclose(found["classify"], alone.sigmoid(), atol=1e-3)
    assert np.allclose(found["score"], paired.sigmoid()[:, 0], atol=1e-3)
    assert found["logit"] == pytest.approx(alone[0].item(), abs=1e-2)
    vectors = np.array(found["embed"])
    assert np.allclose(found["cosine"], vectors @ vectors[0], atol=1e-5)
    assert found["refused"] == "return_token_ids"
    assert found["child"] == [0, model.config.hidden_size]
