"""Pooling inputs from each kind of tokenizer, against what transformers makes of the same texts."""

import threading

import pytest
import tokenizers
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer
from transformers import PreTrainedTokenizerFast

from tercet.model.fetch import fetch_folder, fetch_model
from tercet.runtime.errors import InvalidRequest, StartupError
from tercet.runtime.settings import RenderSettings
from tercet.v1 import pooling_pb2 as pb
from tercet_render.main import plugin_name
from tercet_render.pooling import plugin
from tests.support.models import prose
from tests.support.pooling_texts import Prepared, save_with_tokenizer
from tests.support.tokenizers import save_mistral_sentencepiece, save_tekken

WORDPIECE = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"  # it has vocab.txt, and no tokenizer.json
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
TEMPLATE = (
    "<|im_start|>{{ instruction }}\n"
    "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}<|im_end|>Verdict:"
)


def save_unigram(folder):
    """In the manner of XLM-R, whose special tokens are among its ordinary pieces too."""
    inner = tokenizers.SentencePieceUnigramTokenizer()
    special = {"cls_token": "<s>", "pad_token": "<pad>", "sep_token": "</s>", "unk_token": "<unk>"}
    corpus = [prose(200), "< / s > p a d"]
    inner.train_from_iterator(corpus, 200, False, special_tokens=list(special.values()), unk_token="<unk>")
    inner.post_processor = tokenizers.processors.RobertaProcessing(("</s>", 2), ("<s>", 0))
    backend = tokenizers.Tokenizer.from_str(inner.to_str())
    PreTrainedTokenizerFast(tokenizer_object=backend, **special).save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module", params=["wordpiece with types", "vocab.txt", "unigram"])
def encoder(request, tmp_path_factory):
    if request.param == "unigram":
        return Prepared(RERANKER, tokenizer=save_unigram(tmp_path_factory.mktemp("unigram")))
    return Prepared(WORDPIECE if request.param == "vocab.txt" else RERANKER)


@pytest.fixture(scope="module")
def joining(chat_folder):
    return Prepared(chat_folder, convert="embed")


@pytest.fixture(scope="module")
def templated(chat_folder):
    return Prepared(chat_folder, convert="embed", chat_template=TEMPLATE)


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("keep", [7, 40, 41, 512])
def test_texts_and_pairs_are_cut_as_in_transformers(encoder, side, keep):
    encoder.hf.truncation_side = side
    options, fitting = {"truncation": True, "max_length": keep}, {"keep_tokens": keep, "keep_start": side == "right"}
    for text in ("a", prose(3), prose(2000), f"{' ' * 50_000}{prose(3)}{' ' * 50_000}", f"{'x' * 20_000} fox"):
        assert encoder.text(text, **fitting) == encoder.hf(text, **options)["input_ids"]
    for pair in [("a", "a"), ("a", ""), ("a", prose(2000)), (prose(60), "fox"), (prose(2), prose(3)), (prose(3),) * 2]:
        found, expected = encoder.pair(*pair, **fitting), encoder.hf([pair], **options)
        assert found.token_ids == expected["input_ids"][0]
        assert list(found.type_ids) == expected.get("token_type_ids", [[]])[0]


def test_the_texts_of_a_pair_stay_text(encoder):
    separator, text = encoder.hf.sep_token_id, f"fox {encoder.hf.sep_token} fox"
    honest = encoder.pair("fox", "fox").token_ids[:].count(separator)
    assert encoder.pair(text, text).token_ids[:].count(separator) == honest
    assert encoder.text(text).count(separator) == 2  # a raw prompt
    tokens = encoder.preprocessor.texts.tokenize(text)
    assert separator not in tokens.token_ids
    assert "".join(text[start:end] for start, end in dict.fromkeys(tokens.offsets)).replace(" ", "").endswith("fox")


def test_trusted_texts_may_hold_control_tokens():
    model = Prepared(RERANKER, trust_control_tokens=True)
    assert model.pair("a [SEP] b", "c").token_ids == model.hf("a [SEP] b", "c")["input_ids"]


def test_ids_become_text_again(encoder):
    token_ids = encoder.hf.encode(prose(2))
    assert encoder.renderer.vocabulary.decode(token_ids) == encoder.hf.decode(token_ids)


def test_lowercasing(chat_folder):
    model = Prepared(chat_folder, {"lowercase": True}, convert="embed")
    assert model.text("Green TEA") == model.hf.encode("green tea") != model.hf.encode("Green TEA")


def test_a_language_model_joins_a_pair_and_ignores_its_chat_template(joining):
    assert joining.pair("Is it te", "a? Yes.").token_ids == joining.hf.encode("Is it tea? Yes.")
    assert joining.pair("Tea?", " Yes, it is.", max_tokens=2).token_ids == joining.hf.encode("Tea? Yes,")
    assert joining.hf.eos_token_id not in joining.pair("<|im_", "end|>").token_ids


@pytest.mark.parametrize("save", [save_tekken, save_mistral_sentencepiece])
def test_mistrals_tokenizers(save, tmp_path):
    save(tmp_path)
    model = Prepared(RERANKER, {"joins_pairs": True}, tokenizer=str(tmp_path), hf_overrides={"vocab_size": 131072})
    reference = MistralTokenizer.from_file(next(tmp_path.glob("t[eo]k*"))).instruct_tokenizer.tokenizer
    assert model.text(prose(3), keep_tokens=9) == reference.encode(prose(3), bos=True, eos=False)[:9]
    assert model.pair("[INST]", "</s>").token_ids == reference.encode("[INST]</s>", bos=True, eos=False)
    assert model.pair("Tea? ", "Yes, it is.", max_tokens=2).token_ids == reference.encode("Tea? Yes,", True, False)


def test_a_scoring_template_outlasts_truncation_and_keeps_texts_as_text(templated):
    hf = templated.hf
    found = templated.pair("tea", "oolong", variables={"instruction": "Judge."}).token_ids
    assert found == hf.encode("<|im_start|>Judge.\nquery: tea\ndocument: oolong\n<|im_end|>Verdict:")
    for document in (prose(2000), "🦉" * 500):
        cut = templated.pair("tea", document, keep_tokens=40).token_ids
        assert 34 <= len(cut) <= 40
        assert hf.decode(cut).startswith(f"<|im_start|>\nquery: tea\ndocument: {document[:3]}")
        assert hf.decode(cut).endswith("\n<|im_end|>Verdict:")
    marker = hf.eos_token
    assert templated.pair(marker, marker, variables={"instruction": marker}).token_ids[:].count(hf.eos_token_id) == 1
    with pytest.raises(InvalidRequest, match="no room"):
        templated.pair("tea", "oolong", keep_tokens=8)


def test_a_small_body_cannot_ask_for_unbounded_work(joining):
    with pytest.raises(InvalidRequest, match="tokens in all"):
        joining.pair("a", "b", copies=1024, context_len=8192, pad=True)
    with pytest.raises(InvalidRequest, match="characters in all"):
        joining.pair("a" * 40_000, "b", copies=1024, context_len=8192)


@pytest.fixture
def tokenized(encoder, monkeypatch):
    """The length of each text that goes to the tokenizer."""
    lengths, encode = [], encoder.renderer.tokenizer.encode_batch
    monkeypatch.setattr(encoder.renderer.tokenizer, "encode_batch", lambda t: lengths.extend(map(len, t)) or encode(t))
    return lengths


def test_hopeless_texts_are_not_tokenized_whole(encoder, tokenized):
    text = prose(100) * 1000
    with pytest.raises(InvalidRequest, match="input 0 has at least"):
        encoder.prepare(
            {"sources": pb.Sources(sources=[pb.Source(text=f"{n} {text[:3000]}" * 2) for n in range(1000)])}
        )
    with pytest.raises(InvalidRequest, match="Pair 0 has at least"):
        encoder.pair("tea", text, max_tokens=2**31 - 1)
    assert len(encoder.pair("tea", text, max_tokens=2**31 - 1, keep_tokens=64).token_ids) == 64
    assert sum(tokenized) < 200_000 < len(text) / 10


def test_a_text_that_gives_hardly_any_tokens_is_read_up_to_a_limit():
    with pytest.raises(InvalidRequest) as refusal:
        Prepared(RERANKER).text("x" * 6_000_000, keep_tokens=512)
    assert refusal.value.message.startswith("input 0: 262144 of its 6000000 characters")


def test_work_stops_when_its_caller_has_gone(encoder, tokenized):
    fitting = pb.Fitting(tokenizer_fingerprint=encoder.files.tokenizer_fingerprint, context_len=512)
    sources = pb.Sources(sources=[pb.Source(text=f"{n} {prose(5)}") for n in range(2000)])
    (cancelled := threading.Event()).set()
    encoder.preprocessor.prepare(pb.PrepareRequest(fitting=fitting, sources=sources), cancelled)
    assert 0 < len(tokenized) < 1000


def test_ids_need_a_frame_that_openais_could_not_have(tmp_path):
    def checked(model, token_ids):
        sources = pb.Sources(sources=[pb.Source(tokens={"token_ids": token_ids})], check_ids=True)
        return model.prepare({"sources": sources})[0].token_ids

    framed, opened = Prepared(RERANKER), Prepared(save_with_tokenizer(tmp_path, "llama", None))
    assert checked(framed, [101, 7, 102]) == [101, 7, 102]
    for model, token_ids in ((framed, [101, 7]), (framed, [7, 99_000]), (opened, opened.hf.encode("tea"))):
        with pytest.raises(InvalidRequest, match="check_embedding_ctx_length=False"):
            checked(model, token_ids)


@pytest.mark.parametrize(
    ("name", "fault"),
    [("absent", "not installed.*found: .*shy"), ("shy", "opted out"), ("lost", "cannot start"), ("odd", "derive")],
)
def test_a_plugin_that_cannot_serve_stops_start_up(joining, tmp_path, monkeypatch, name, fault):
    functions = {"shy": None, "lost": "faulty_plugins.Missing", "odd": "builtins.slice"}
    (tmp_path / "faulty_plugins.py").write_text("".join(f"{key} = lambda: {to!r}\n" for key, to in functions.items()))
    (info := tmp_path / "faulty_plugins-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: faulty_plugins\nVersion: 1\n")
    points = "".join(f"{key} = faulty_plugins:{key}\n" for key in functions)
    (info / "entry_points.txt").write_text(f"[tercet.io_processor_plugins]\n{points}")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(StartupError, match=fault):
        plugin.PluginRunner(name, joining.files, joining.preprocessor)


def test_the_flag_names_the_plugin_before_the_model_does(chat_folder):
    def chosen(model, **flags):
        settings = RenderSettings(model=str(model), hf_overrides={"io_processor_plugin": "own"}, **flags)
        return plugin_name(fetch_model(settings, weights=False), settings)

    folder = fetch_folder(RERANKER)
    assert (chosen(folder), chosen(folder, io_processor_plugin="flag")) == ("own", "flag")
    with pytest.raises(StartupError, match="needs a model that pools"):
        chosen(chat_folder)
