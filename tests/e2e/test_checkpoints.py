"""Checkpoints as a running server meets them."""

import shutil

import pytest
import torch
from transformers import AutoModelForImageTextToText

from tercet.model.fetch import fetch_folder
from tests.support.families import FAMILIES
from tests.support.folders import edit_config, tiny_model
from tests.support.hub import SILENCE, hub
from tests.support.processes import serve
from tests.support.tokenizers import save_sentencepiece_style

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"


def test_a_wrapper_from_a_mirror_with_no_listing_and_then_from_the_cache(tmp_path):
    size = len(save_sentencepiece_style(folder := tmp_path / "published"))
    model = tiny_model("mistral3", tied=False)
    model.resize_token_embeddings(size, mean_resizing=False)
    model.save_pretrained(folder, max_shard_size="50KB", save_original_format=False)
    edit_config(folder, tie_word_embeddings=True)
    prompt = [1, 9, 20, 7]
    expected = AutoModelForImageTextToText.from_pretrained(folder)(torch.tensor([prompt])).logits[0, -1].log_softmax(-1)

    with hub({"acme/tide": folder}) as mirror:
        environment = {"HF_ENDPOINT": mirror.url, "HF_HUB_ETAG_TIMEOUT": "1000000000"}
        flags = "--download-dir", tmp_path / "cache", "--kernels", "reference", "--language-model-only"
        for mirror.fault in (None, SILENCE):
            with serve(tmp_path, *flags, model="acme/tide", environment=environment) as server:
                reply = server.ready().complete(prompt, max_tokens=1, temperature=0, logprobs=0)
                assert reply["choices"][0]["logprobs"]["token_logprobs"] == [
                    pytest.approx(expected.max().item(), abs=1e-3)
                ]
                assert ("the hub does not answer" in server.log) == (mirror.fault == SILENCE)


def test_a_wrapper_of_a_hybrid_with_experts_chats_natively_and_refuses_images(tmp_path, chat_folder, hf_tokenizer):
    model = FAMILIES["qwen3_5_moe"](folder := tmp_path / "model", vocab_size=49152)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(chat_folder / name, folder)
    messages = [{"role": "user", "content": "When is high tide?"}]
    prompt = hf_tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    expected = model(torch.tensor([prompt])).logits[0, -1].log_softmax(-1).max().item()
    picture = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:image/png;base64,AA=="}}]}]
    with serve(tmp_path, "--kernels", "reference", "--language-model-only", model=folder) as server:
        reply = server.ready().post(
            "/v1/chat/completions", messages=messages, max_tokens=2, temperature=0, logprobs=True
        )
        assert reply["choices"][0]["logprobs"]["content"][0]["logprob"] == pytest.approx(expected, abs=1e-3)
        refusal = server.http.post("/v1/chat/completions", json={"messages": picture})
        assert (refusal.status_code, "image" in refusal.text) == (400, True)


def test_a_small_cache_cuts_a_pooling_models_default_length(tmp_path):
    flags = "--num-gpu-blocks-override", 2, "--kernels", "reference"
    with serve(tmp_path, *flags, model=fetch_folder(EMBEDDER, weights=True)) as server:
        assert server.ready().http.get("/v1/models").json()["data"][0]["max_model_len"] == 64
        assert "the context is cut" in server.log
        long = {"input": "tide " * 100}
        assert server.http.post("/v1/embeddings", json=long).status_code == 400
        assert server.post("/v1/embeddings", **long, truncate_prompt_tokens=-1)["usage"]["prompt_tokens"] == 64
