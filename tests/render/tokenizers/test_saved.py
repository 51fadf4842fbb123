"""A saved tokenizer, against transformers' own."""

import json

import pytest
from tokenizers import models
from transformers import PreTrainedTokenizerFast

from tercet.model.fetch import fetch_folder
from tercet_render.tokenizers import hf, saved
from tercet_render.tokenizers.hf import HfTokenizer
from tercet_render.tokenizers.saved import SavedTokenizer
from tests.support.models import CHAT_MODEL, prose
from tests.support.tokenizers import save_sentencepiece_style

WORDPIECE = "cross-encoder/ms-marco-MiniLM-L6-v2"  # its tokenizer.json truncates and pads
TEXTS = ["", " ", prose(60), "Ünï 漢字 🙂\n\t 12345", "<s>a</s> [SEP] <|im_end|>b"]


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    return tmp_path / "home" / "tercet" / "tokenizers"


@pytest.fixture
def folder(tmp_path):
    save_sentencepiece_style(tmp_path / "model")
    return tmp_path / "model"


def configure(folder, **changes):
    path = folder / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def behaviour(tokenizer):
    return (
        [tokenizer.tokenize(text, special=on, offsets=on) for text in TEXTS for on in (False, True)],
        [tokenizer.encode_literally(text) for text in TEXTS],
        (tokenizer.encode_batch(TEXTS), tokenizer.special_tokens(1), tokenizer.special_tokens(2)),
        (tokenizer.vocabulary(50_000), tokenizer.pieces([-1, 0, 300, 10**6]), tokenizer.markers, tokenizer.info()),
        (tokenizer.eos_token_id, tokenizer.pad_token_id, tokenizer.unk_token_id, tokenizer.hf.special_tokens_map),
    )


@pytest.mark.parametrize(
    "kind",
    [CHAT_MODEL, WORDPIECE, {}, {"tokenizer_class": "LlamaTokenizer"}, {"split_special_tokens": True}],
    ids=str,
)
def test_it_does_all_that_transformers_own_does(kind, folder, monkeypatch):
    if isinstance(kind, str):
        folder = fetch_folder(kind)
    else:
        configure(folder, **kind)
    lowercase = not kind
    expected = behaviour(HfTokenizer(folder, lowercase=lowercase))
    HfTokenizer(folder, save=True)
    monkeypatch.setattr(hf, "_load", lambda *_: pytest.fail("it was not saved"))
    assert behaviour(HfTokenizer(folder, lowercase=lowercase, save=True)) == expected


def test_a_changed_folder_is_loaded_anew(folder):
    assert HfTokenizer(folder, save=True).eos_token_id == 2
    configure(folder, eos_token="<s>")
    assert HfTokenizer(folder, save=True).eos_token_id == 1


def test_a_damaged_file_is_replaced_and_an_unwritable_cache_is_done_without(folder, cache, monkeypatch):
    expected = behaviour(HfTokenizer(folder, save=True))
    [path] = cache.iterdir()
    path.write_bytes(damaged := path.read_bytes()[:-20])
    assert behaviour(HfTokenizer(folder, save=True)) == expected
    assert path.read_bytes() != damaged
    monkeypatch.setenv("XDG_CACHE_HOME", str(path))
    assert behaviour(HfTokenizer(folder, save=True)) == expected


def test_what_would_change_is_not_saved(folder):
    class Shouting(PreTrainedTokenizerFast):
        def encode(self, text, **options):
            return super().encode(text.upper(), **options)

    two_for_one_id = PreTrainedTokenizerFast.from_pretrained(folder)
    two_for_one_id.backend_tokenizer.model = models.BPE({"a": 0, "b": 1, "c": 1}, [])
    for own in (Shouting.from_pretrained(folder), two_for_one_id):
        assert saved.read_or_load(folder, lambda own=own: own) is own
    assert not isinstance(HfTokenizer(folder, trust_remote_code=True, save=True).hf, SavedTokenizer)
