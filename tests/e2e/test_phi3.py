import shutil

import pytest
import torch

from tests.support.families import FAMILIES
from tests.support.processes import serve

SHORT, CONTEXT = 64, 80


def test_a_default_chat_gets_what_transformers_generates(tmp_path, quick_model, hf_tokenizer):
    """It has no `max_tokens`, so it begins with the short rotary factors and ends with the long ones."""
    folder = tmp_path / "phi3"
    reference = FAMILIES["phi3"](folder, vocab_size=49152, original_max_position_embeddings=SHORT, sliding_window=None)
    for path in quick_model.glob("tokenizer*.json"):
        shutil.copy(path, folder)
    messages = [{"role": "user", "content": "When is high tide in the harbour?"}]
    prompt = hf_tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    expected = reference.generate(**prompt, max_length=CONTEXT, output_logits=True, return_dict_in_generate=True)
    length = prompt["input_ids"].shape[1]
    assert 32 < length < SHORT < expected.sequences.shape[1]

    with serve(tmp_path, "--max-model-len", CONTEXT, "--kernels", "reference", model=folder) as server:
        chat = {"messages": messages, "temperature": 0, "logprobs": True}
        first, again = (server.ready().post("/v1/chat/completions", **chat) for _ in range(2))
    logprobs = [token["logprob"] for token in first["choices"][0]["logprobs"]["content"]]
    assert logprobs == pytest.approx(torch.cat(expected.logits).log_softmax(-1).amax(-1).tolist(), abs=1e-4)
    assert again["choices"][0]["message"] == first["choices"][0]["message"]
    assert again["usage"]["prompt_tokens_details"]["cached_tokens"] == 32
