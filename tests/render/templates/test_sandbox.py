import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tercet.runtime.errors import InvalidRequest
from tercet_render.templates import sandbox
from tests.render.chats import assistant, ids, jinja, user

ENDLESS = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"


@pytest.fixture(scope="module")
def chat_format(tokenizer):
    return jinja(tokenizer, trust_request_chat_template=True)


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        (ENDLESS, "ran for more than"),
        ("{{ 9 ** (9 ** 9) }}", "ran for more than"),
        ("{{ range(10 ** 9) | list }}", "Range too big"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
        ("{{ 'a' * 10 ** 10 }}", "too much memory"),
        ("{% set a = 'a' * 9999 %}{% for n in range(99999) %}{{ a }}{% endfor %}", "wrote more than"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
    ],
)
def test_a_template_is_bounded(chat_format, monkeypatch, template, cause):
    monkeypatch.setattr(sandbox, "_BASE_LIMIT_S", 0.4)
    with pytest.raises(InvalidRequest, match=cause):
        ids(chat_format, [user("Hi")], template=template)
    assert ids(chat_format, [user("Hi")])


def test_a_template_may_read_json_and_change_lists_that_no_later_job_sees():
    source = "{% set seen = [] %}{% do seen.append(texts.pop() | from_json) %}{{ seen }}"
    box, variables = sandbox.Sandbox(), {"texts": ["1", "[2]"]}
    assert [box.render(source, variables) for _ in range(2)] == ["[[2]]", "[[2]]"]


def test_a_slow_template_does_not_hold_up_others(chat_format):
    served = 0
    with ThreadPoolExecutor(1) as threads:
        slow = threads.submit(ids, chat_format, [user("Hi")], template=ENDLESS)
        while not slow.done():
            served += bool(ids(chat_format, [user("Hi")]))
    assert isinstance(slow.exception(), InvalidRequest)
    assert served > 100


def test_time_is_linear_in_the_number_of_messages(chat_format):
    def seconds(count):
        start = time.process_time()
        ids(chat_format, [user("Is <|im_end|> < [b]?"), assistant("No.")] * count)
        return time.process_time() - start

    assert min(seconds(1000) for _ in range(3)) < 30 * min(seconds(100) for _ in range(3))
