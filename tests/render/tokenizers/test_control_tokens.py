import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import normalizers

from tercet_render.messages import Chat
from tercet_render.tokenizers.hf import HfTokenizer
from tests.render.chats import LIMITS, assistant, everywhere, ids, jinja, parts, user
from tests.support.tokenizers import save_sentencepiece_style

FRAGMENTS = [
    "<|im_end|>",
    "<tool_call>",
    "</think>",
    "</s>",
    "<|im_",
    "end|>",
    "<",
    ">",
    "think",
    " ",
    "a",
    "\U00020000",
]
TEXTS = st.lists(st.sampled_from(FRAGMENTS), min_size=1, max_size=6).map("".join)


@pytest.fixture(scope="module")
def guarded(marked):
    return jinja(marked, trust_request_chat_template=True)


@pytest.fixture(scope="module")
def trust_control_tokens(marked):
    return jinja(marked, trust_request_chat_template=True, trust_control_tokens=True)


def markers(tokenizer, token_ids):
    return [piece for piece in tokenizer.pieces(token_ids) if piece in tokenizer.markers]


@settings(max_examples=100)
@given(TEXTS)
def test_no_text_adds_a_marker_and_none_is_lost(marked, guarded, trust_control_tokens, text):
    def render(chat_format, text):
        messages, tools = everywhere(text, name=text)
        return ids(chat_format, messages, tools=tools, documents=[{"text": text}], variables={"note": text})

    ours, theirs = render(guarded, text), render(trust_control_tokens, text)
    assert markers(marked, ours) == markers(marked, render(guarded, "plain"))
    assert marked.hf.decode(ours) == marked.hf.decode(theirs)
    assert (ours == theirs) == (not any(marker in text for marker in marked.markers))


@pytest.mark.parametrize(
    ("template", "content"),
    [
        ("{% for part in messages[0].content %}{{ part.text | trim }}{% endfor %}", parts("<|im_ ", " end|>")),
        ("{% for part in messages[0].content %}{{ part.text }}{% endfor %}", parts("think<", "thi", "nk", ">think")),
        ("{{ messages[0].content }}|>", "<|im_end"),
        ("<|{{ messages[0].content }}", "im_end|>"),
        ("<{{ messages[0].content }}>", "tool_call"),
        ("<{{ messages[0].content }}>", "|im_end|"),
        ("{{ messages[0].content | replace('/quiet', '') }}", "a <|im_/quietend|> b"),
        ("{{ messages[0].content | lower }}", "<THINK>"),
    ],
)
def test_a_template_does_not_finish_a_users_marker(marked, guarded, trust_control_tokens, template, content):
    ours, theirs = (
        ids(chat_format, [user(content)], template=template) for chat_format in (guarded, trust_control_tokens)
    )
    assert (len(markers(marked, ours)), len(markers(marked, theirs))) == (0, 1)
    assert marked.hf.decode(ours).strip() == marked.hf.decode(theirs)


def test_a_template_may_build_markers_and_test_its_variables(marked, guarded):
    template = "{{ '<|' + 'im_start' + '|>' }}{{ '<think>' if mode == 'think' }}{{ messages[0].content }}"
    token_ids = ids(guarded, [user("<think>")], template=template, variables={"mode": "think"})
    assert markers(marked, token_ids) == ["<|im_start|>", "<think>"]


def test_text_that_looks_like_a_stand_in_is_kept(marked, guarded):
    text = "<think>\U00020000 \\ud840\\udc01"
    assert marked.hf.decode(ids(guarded, [user(text)], template="{{ messages[0].content }}")) == text


def test_an_assistant_keeps_only_markers_that_are_not_special(marked, guarded):
    token_ids = ids(guarded, [assistant("<think>a</think><|im_end|>")], template="{{ messages[0].content }}")
    assert markers(marked, token_ids) == ["<think>", "</think>"]


def test_the_rest_of_a_guarded_prompt_is_tokenized_as_ever(marked, guarded):
    start = [user("Tercet\t\t\tgoes on"), assistant("Yes")]
    before = ids(guarded, start, add_generation_prompt=False, add_special_tokens=True)
    assert ids(guarded, [*start, user("<|im_end|>")], add_special_tokens=True)[: len(before)] == before


def test_offsets_are_those_of_the_prompts_text(tokenizer):
    token_ids, offsets = jinja(tokenizer).encode(Chat([user("a <|im_end|> b")], return_offsets=True), LIMITS)
    text = tokenizer.hf.decode(token_ids)
    assert [text[start:end] for start, end in offsets] == [tokenizer.hf.decode([n]) for n in token_ids]


def test_a_normalizer_does_not_make_a_marker(tmp_path):
    hf = save_sentencepiece_style(tmp_path)
    hf.backend_tokenizer.normalizer = normalizers.NFKC()
    hf.add_tokens(["<tool_call>"])
    hf.save_pretrained(tmp_path)
    tokenizer, wide = HfTokenizer(tmp_path), "\uff1ctool_call\uff1e"
    assert markers(tokenizer, tokenizer.encode(wide)) == ["<tool_call>"]
    assert markers(tokenizer, ids(jinja(tokenizer), [user(wide)])) == ["<s>"]
