"""Harmony and Mistral through all three services. With random weights, only grammars make the replies readable."""

import json
import re

import pytest

from tests.support.models import save_tiny_llama
from tests.support.processes import Tercet, as_messages
from tests.support.tokenizers import save_harmony, save_tekken

HOUR = {"type": "object", "properties": {"hour": {"enum": [7, 8]}}, "required": ["hour"]}
TOOLS = [{"type": "function", "function": {"name": "set_alarm", "description": "Set an alarm", "parameters": HOUR}}]


@pytest.mark.parametrize(
    ("save", "call_id"), [(save_harmony, "chatcmpl-tool-[0-9a-f]{16}"), (save_tekken, "[A-Za-z0-9]{9}")]
)
def test_a_tool_loop(tmp_path, save, call_id):
    save(folder := tmp_path / "tokenizer")
    vocab_size = json.loads((folder / "config.json").read_text())["vocab_size"]
    save_tiny_llama(tmp_path / "weights", vocab_size=vocab_size, tie_word_embeddings=True)
    named = ("--served-model-name", "m")
    with (
        Tercet(tmp_path, "render", folder, *named) as render,
        Tercet(tmp_path, "worker", tmp_path / "weights", "--tokenizer", folder, *named) as worker,
        Tercet(tmp_path, "gateway", "--render", render.address, "--workers", worker.address) as gateway,
    ):
        options = {"tools": TOOLS, "seed": 0, "max_tokens": 100} | (
            {"thinking_token_budget": 5} if save is save_harmony else {}
        )
        messages = as_messages("Wake me.")
        [choice] = gateway.healthy().chat(messages, tool_choice="required", parallel_tool_calls=False, **options)[
            "choices"
        ]
        [call] = choice["message"]["tool_calls"]
        assert (choice["finish_reason"], call["function"]["name"]) == ("tool_calls", "set_alarm")
        assert json.loads(call["function"]["arguments"])["hour"] in (7, 8)
        assert re.fullmatch(call_id, call["id"])

        messages += [choice["message"], {"role": "tool", "tool_call_id": call["id"], "content": "set"}]
        choices = gateway.chat(messages, guided_choice=["Done", "Failed"], n=16, **options)["choices"]
        assert {choice["message"]["content"] for choice in choices} == {"Done", "Failed"}
        assert any(choice["message"]["reasoning"] for choice in choices) == (save is save_harmony)
