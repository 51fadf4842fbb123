import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tercet.model.vocabulary import Vocabulary
from tercet.runtime.errors import StartupError
from tercet.v1.render_pb2 import PromptLimits
from tercet_render.tokenizers.hf import HfTokenizer
from tests.support.models import prose
from tests.support.tokenizers import save_sentencepiece_style


@pytest.fixture(scope="module", params=["byte-level", "sentencepiece"])
def pair(request, tokenizer, tmp_path_factory):
    if request.param == "sentencepiece":
        save_sentencepiece_style(folder := tmp_path_factory.mktemp("tokenizer"))
        tokenizer = HfTokenizer(folder)
    return tokenizer, Vocabulary(tokenizer.vocabulary(len(tokenizer.hf) + 3))


@given(st.text() | st.builds(prose, st.just(1), st.integers()))
def test_joined_token_bytes_are_the_tokenizers_own_decoding(pair, text):
    tokenizer, vocabulary = pair
    token_ids = tokenizer.encode(text)
    assert vocabulary.decode(token_ids) == tokenizer.hf.decode(token_ids)


def test_every_token_reads_as_it_does_in_the_middle_of_a_text(pair):
    tokenizer, vocabulary = pair
    start, count = tokenizer.encode("The"), len(tokenizer.hf)
    assert [vocabulary.decode([*start, n]) for n in range(count)] == [
        tokenizer.hf.decode([*start, n]) for n in range(count)
    ]
    assert vocabulary.token_bytes[count:] == [b""] * 3
    assert tokenizer.hf.eos_token_id in vocabulary.special_ids


@pytest.mark.parametrize("keep_start", [True, False])
def test_clipping_a_long_text_does_not_change_what_truncation_keeps(tokenizer, keep_start):
    text, kept = prose(2000), slice(50) if keep_start else slice(-50, None)
    clipped = tokenizer.clip(text, PromptLimits(context_len=100, keep_tokens=50, keep_start=keep_start), "prompt")
    assert len(clipped) < len(text) / 2
    assert tokenizer.encode(clipped)[kept] == tokenizer.encode(text)[kept]


@pytest.mark.parametrize("unit", ["word ", "a", " ", "龘", "<|im_end|>", "=" * 70 + "\n"])
def test_a_text_that_just_fits_is_not_hopeless(tokenizer, unit):
    text = unit * (140_000 // len(unit))
    tokenizer.reject_too_long(text, PromptLimits(context_len=len(tokenizer.encode(text))), "prompt")


def test_a_tokenizers_own_code_runs_only_when_trusted(tmp_path):
    save_sentencepiece_style(tmp_path)
    (tmp_path / "own.py").write_text(
        "from transformers import PreTrainedTokenizerFast\nclass Own(PreTrainedTokenizerFast): pass\n"
    )
    config = json.loads((tmp_path / "tokenizer_config.json").read_text())
    config |= {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": [None, "own.Own"]}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    with pytest.raises(StartupError, match="--trust-remote-code"):
        HfTokenizer(tmp_path)
    assert type(HfTokenizer(tmp_path, trust_remote_code=True).hf).__name__ == "Own"


def test_markers_are_the_added_tokens_that_are_neither_words_nor_whitespace(marked):
    vocabulary = marked.vocabulary(len(marked.hf))
    added, special = (set(marked.pieces(ids)) for ids in (vocabulary.added_token_ids, vocabulary.special_token_ids))
    assert {"<|im_end|>", "<tool_call>", "<think>"} <= added
    assert special < added
    assert not added & {"Tercet", "\t\t\t"}


def test_info_and_pieces(tokenizer, chat_folder):
    info = tokenizer.info()
    assert (info["tokenizer_class"], info["chat_template"]) == (type(tokenizer.hf).__name__, tokenizer.hf.chat_template)
    assert chat_folder.name not in json.dumps(info)
    assert tokenizer.pieces([*tokenizer.encode(" a<|im_end|>"), -1, 10**6]) == ["Ġa", "<|im_end|>", "", ""]
