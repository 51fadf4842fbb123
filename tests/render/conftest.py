import pytest
from transformers import AutoTokenizer

from tercet_render.tokenizers.hf import HfTokenizer
from tests.render.chats import TOOL_TEMPLATE
from tests.support.tokenizers import save_sentencepiece_style


@pytest.fixture(scope="session")
def tokenizer(chat_folder):
    return HfTokenizer(chat_folder)


@pytest.fixture(scope="session", params=["byte-level", "sentencepiece"])
def marked(request, chat_folder, tmp_path_factory):
    """With Qwen's kinds of added token, and a template that uses them."""
    folder = tmp_path_factory.mktemp("marked")
    hf = (
        AutoTokenizer.from_pretrained(chat_folder)
        if request.param == "byte-level"
        else save_sentencepiece_style(folder)
    )
    hf.add_tokens(["<|im_start|>", "<|im_end|>"], special_tokens=True)
    hf.add_tokens(["<tool_call>", "</tool_call>", "<think>", "</think>", "Tercet", "\t\t\t"])
    hf.chat_template = TOOL_TEMPLATE
    hf.save_pretrained(folder)
    return HfTokenizer(folder)
