import logging
import string

import pytest
from transformers import AutoTokenizer

from tercet.model.vocabulary import Vocabulary
from tercet_render.labels import find_labels
from tercet_render.tokenizers.hf import HfTokenizer
from tests.render.chats import jinja, load
from tests.support.tokenizers import save_harmony, save_mistral_sentencepiece, save_sentencepiece_style, save_tekken

LABELS = [*string.ascii_uppercase, "yes", "no", *string.digits]
TURNS = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"


@pytest.fixture(autouse=True)
def _log_reasons(caplog):
    caplog.set_level(logging.INFO, "tercet_render.labels")


@pytest.fixture(scope="module")
def thinker(chat_folder, tmp_path_factory):
    hf = AutoTokenizer.from_pretrained(chat_folder)
    hf.add_tokens(["<think>", "</think>"])
    hf.save_pretrained(folder := tmp_path_factory.mktemp("thinker"))
    return HfTokenizer(folder)


def find(tokenizer, chat_format, size=50_000):
    """The ending's text and each label's, or None."""
    vocabulary = Vocabulary(tokenizer.vocabulary(size))
    if (labels := find_labels(tokenizer, chat_format, vocabulary)) is None:
        return None
    spelled = {label: vocabulary.token_text(token_id) for label, token_id in labels.token_ids.items()}
    return "".join(map(vocabulary.token_text, labels.prompt_ending)), spelled


def exactly(ending):
    return ending, {label: label for label in LABELS}


@pytest.mark.parametrize(
    ("template", "ending"),
    [
        (None, "<|im_start|>assistant\n"),
        (TURNS + "<|im_start|>", "<|im_start|>"),
        # No marker follows the message, so the ending must leave the message out.
        ("<|im_start|>[user] {{ messages[0].content }} [bot]", " [bot]"),
        (
            TURNS + "{% if enable_thinking is false %}<think>\n\n</think>\n{% else %}<think>{% endif %}Answer:",
            "</think>\nAnswer:",
        ),
    ],
)
def test_labels_are_the_tokens_that_follow_the_prompt(thinker, template, ending):
    assert find(thinker, jinja(thinker, template)) == exactly(ending)


@pytest.mark.parametrize(
    ("template", "reason"),
    [
        (TURNS + "Answer: ", "'A' is not one token"),  # the space would join the label
        (TURNS + "{# </think> #}<|im_start|>assistant\n<think>\n", "first token"),
        ("{{ raise_exception('Only\\nin French') }}", "Only in French"),
    ],
)
def test_a_template_that_rules_decisions_out_is_explained_in_one_line(thinker, caplog, template, reason):
    assert find(thinker, jinja(thinker, template, reasoning_parser="qwen3")) is None
    [record] = caplog.records
    assert reason in record.getMessage()


def test_sentencepiece_adds_no_space_after_a_marker(tmp_path):
    hf = save_sentencepiece_style(tmp_path)
    hf.add_tokens(["yes", "no"])
    hf.save_pretrained(tmp_path)
    tokenizer = HfTokenizer(tmp_path)
    assert find(tokenizer, jinja(tokenizer, "{{ messages[0].content }}</s>bot:"), len(hf)) == exactly("</s>bot:")


def test_tekken(tmp_path):
    save_tekken(tmp_path)
    assert find(*load(tmp_path), 131072) == exactly("[/INST]")


@pytest.mark.parametrize(
    ("save", "size", "reason"),
    [(save_harmony, 201088, "first token"), (save_mistral_sentencepiece, 32768, "'0' is not one token")],
)
def test_formats_that_cannot_answer_with_one_token(tmp_path, caplog, save, size, reason):
    save(tmp_path)
    assert find(*load(tmp_path), size) is None
    assert reason in caplog.text
