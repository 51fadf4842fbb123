"""Whatever a client may send reaches the prompt. bench/histories.py does the same for published templates."""

import itertools
import json
import random
import re

import pytest

from tercet.runtime.errors import InvalidRequest
from tercet.v1.render_pb2 import TOOL_CHOICE_AUTO
from tests.render.call_templates import CALL_TEMPLATES, TRAIT_TEMPLATES
from tests.render.chats import ids, jinja
from tests.render.histories import AGAIN, ASK, HISTORIES, LATE, READ, RULES, SAID, STEP, answer, calling, lost_words


@pytest.fixture(scope="module")
def show(tokenizer):
    formats = {name: jinja(tokenizer, source) for name, source in (CALL_TEMPLATES | TRAIT_TEMPLATES).items()}
    return lambda name, messages, tools=READ: tokenizer.hf.decode(
        ids(formats[name], messages, tools=tools, tool_choice=TOOL_CHOICE_AUTO)
    )


@pytest.mark.parametrize("trait", TRAIT_TEMPLATES)
def test_every_text_call_result_and_parameter_is_shown_as_text(show, trait):
    for name, (messages, tools) in HISTORIES.items():
        prompt = show(trait, messages, tools)
        assert (lost_words(prompt, messages, tools), "'type': 'text'" in prompt) == ([], False), (name, prompt)


def test_a_history_that_the_template_shows_whole_is_as_in_transformers(show, tokenizer):
    messages = [RULES, ASK, SAID, LATE, AGAIN, AGAIN]
    options = {"chat_template": CALL_TEMPLATES["objects"], "add_generation_prompt": True, "tokenize": False}
    assert show("objects", messages) == tokenizer.hf.apply_chat_template(messages, READ, **options)


@pytest.mark.parametrize("trait", [trait for trait in TRAIT_TEMPLATES if "alone" not in trait])
def test_a_late_system_message_leaves_the_prompt_before_it_as_it_was(show, trait):
    for start, last in ([RULES, ASK, SAID, AGAIN], "USER_B"), ([RULES, *STEP], "RESULT_A"):
        before = show(trait, start).partition(last)[0] + last
        assert show(trait, [*start, LATE]).startswith(before)
        assert show(trait, [*start, LATE, calling("B"), answer("B")]).startswith(before)


def test_results_that_come_out_of_order_go_with_their_calls(show):
    prompt = show("objects", [ASK, calling("A", "B"), answer("B"), answer("A")])
    assert prompt.index("RESULT_A") < prompt.index("RESULT_B")


def test_what_no_form_shows_is_refused_by_its_place(tokenizer):
    first_word = jinja(tokenizer, "{{ messages[0].content.split()[0] }}")
    with pytest.raises(InvalidRequest, match=r"no place for messages\[1\] \(role assistant\)"):
        ids(first_word, [ASK, SAID, AGAIN])


def _random_history(rng):
    """Each text and call has a word of its own. Ids repeat, are missing, or name no call."""
    words = (f"WORD_{number}_" for number in itertools.count())

    def call():
        function = {"name": "read", "arguments": json.dumps({"path": next(words)})}
        return {"id": rng.choice(["a", "b", "abcdefghi", ""]), "type": "function", "function": function}

    messages = []
    for role in rng.choices(["system", "developer", "user", "assistant", "tool"], [1, 1, 3, 4, 4], k=rng.randint(1, 7)):
        messages.append({"role": role, "content": rng.choice([next(words), next(words), ""])})
        if role == "assistant" and rng.random() < 0.7:
            messages[-1]["tool_calls"] = [call() for _ in range(rng.randint(1, 3))]
        if role == "tool" and rng.random() < 0.8:
            messages[-1]["tool_call_id"] = rng.choice(["a", "b", "abcdefghi", "other"])
    return messages


@pytest.mark.parametrize("trait", TRAIT_TEMPLATES)
def test_turns_in_any_order_are_shown_whole(show, trait):
    rng = random.Random(trait)
    for _ in range(150):
        messages = _random_history(rng)
        prompt = show(trait, messages)
        assert [word for word in re.findall(r"WORD_\d+_", str(messages)) if word not in prompt] == [], (
            messages,
            prompt,
        )
