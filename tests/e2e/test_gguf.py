"""A real model from a GGUF file alone, through the OpenAI SDK."""

import json
from copy import deepcopy

import pytest
import torch
from openai import OpenAI

from tests.support.gguf_files import describe, describe_smollm_tokenizer, load_dequantized, quantize, write
from tests.support.hub import hub
from tests.support.processes import serve
from tests.support.tools import QUESTION

CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris", "Oslo"]}},
    "required": ["city"],
    "additionalProperties": False,
}


def test_a_repositorys_quantization_chats_and_follows_a_schema(tmp_path, chat_folder, hf_model, hf_tokenizer):
    metadata, tensors = describe(hf_model)
    whole = write(tmp_path / "repo/smol.gguf", metadata | describe_smollm_tokenizer(chat_folder), tensors, "F16")
    path, messages = quantize(whole, "Q8_0"), [{"role": "user", "content": QUESTION}]
    whole.unlink()
    with hub({"acme/smol-GGUF": path.parent}, "siblings") as mirror:
        flags = "--download-dir", tmp_path / "cache", "--served-model-name", "smol", "--load-format", "gguf"
        with serve(tmp_path, *flags, model="acme/smol-GGUF:q8_0", environment={"HF_ENDPOINT": mirror.url}) as server:
            load_dequantized(reference := deepcopy(hf_model), path)
            create = OpenAI(base_url=f"{server.ready().url}/v1", api_key="none").chat.completions.create
            reply = create(model="smol", messages=messages, temperature=0, logprobs=True)
            schema = {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}}
            held = create(model="smol", messages=messages, temperature=0, response_format=schema, max_tokens=40)

    [choice], prompt = reply.choices, hf_tokenizer.apply_chat_template(messages, add_generation_prompt=True).input_ids
    assert (choice.finish_reason, reply.usage.prompt_tokens) == ("stop", len(prompt))
    assert "Paris" in choice.message.content
    output = hf_tokenizer.encode(choice.message.content)
    logprobs = reference(torch.tensor([prompt + output])).logits[0, len(prompt) - 1 :].log_softmax(-1)
    expected = [row[token].item() for row, token in zip(logprobs, output, strict=False)]
    assert [each.logprob for each in choice.logprobs.content[: len(output)]] == pytest.approx(expected, abs=0.1)
    assert json.loads(held.choices[0].message.content)["city"] in ("Paris", "Oslo")
