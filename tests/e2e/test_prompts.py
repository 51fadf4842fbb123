"""All that a request gives reaches the prompt, or is refused by name."""

import pytest

from tests.render.chats import TOOLS, assistant, call, result, user

CHAT = "/v1/chat/completions"


def prompt(server, hf_tokenizer, **body):
    return hf_tokenizer.decode(server.post(f"{CHAT}/render", **body)["token_ids"])


def refusal(server, path, **body):
    response = server.http.post(path, json=body)
    assert response.status_code == 400, response.text
    return response.json()["error"]


def test_tools_are_shown_when_none_may_be_called(quick_server, hf_tokenizer):
    shown = prompt(quick_server, hf_tokenizer, messages=[user("Hi")], tools=TOOLS, tool_choice="none")
    assert "Today's <sky>" in shown


def test_broken_arguments_are_shown_as_they_were(quick_server, hf_tokenizer):
    messages = [user("Hi"), assistant(None, tool_calls=[call("1", '{"city": "Os')]), result("1", "Error")]
    assert '{"city": "Os' in prompt(quick_server, hf_tokenizer, messages=messages)


def test_documents_that_the_template_never_reads_are_refused(quick_server):
    assert refusal(quick_server, CHAT, messages=[user("Hi")], documents=[{"text": "Ebb"}])["param"] == "documents"


@pytest.mark.parametrize(
    ("path", "field", "fitting", "faulty"),
    [
        ("/v1/completions", "prompt", "a", "a " * 9000),
        ("/v1/completions", "prompt", [5], [5] * 9000),
        ("/v1/completions", "prompt", [5], [10**6]),
        (f"{CHAT}/batch", "messages", [user("a")], [user("a " * 9000)]),
    ],
    ids=["text", "ids", "unknown id", "conversation"],
)
def test_a_refusal_in_a_batch_gives_the_index(quick_server, path, field, fitting, faulty):
    assert f"{field}[2]" in refusal(quick_server, path, **{field: [fitting, fitting, faulty]})["message"]
