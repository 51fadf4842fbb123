"""The conversation, and its settings."""

import re

from playwright.sync_api import expect

from tests.support.browser import sideways_overflow
from tests.support.playground import (
    LABELS,
    ODD_NAME,
    PHONE,
    amend_chats,
    answer,
    bodies_sent,
    button,
    content,
    double_click,
    engine,
    held,
    inch,
    opened,
    part,
    say,
    show_settings,
    tokens,
)
from tests.support.processes import as_messages, eventually


def test_a_conversation_is_the_one_that_the_api_gives(page, front):
    sent, settings = bodies_sent(page), {"temperature": 0.8, "top_p": 0.9, "seed": 0}
    page.get_by_label("System prompt").fill("Be brief.")
    messages = [{"role": "system", "content": "Be brief."}]
    for text, max_tokens in (("Hello", 40), ("Go on", 25)):
        turn = say(page, text, max_tokens=max_tokens, **settings)
        messages += as_messages(text)
        messages.append({"role": "assistant", "content": answer(turn)})
        assert messages[-1]["content"] == content(front.chat(messages[:-1], max_tokens=max_tokens, **settings))
        assert sent()[-1]["messages"] == messages[:-1]
        assert tokens(turn) == max_tokens
        expect(part(turn, "wait")).to_have_text(re.compile(r"[\d.]+\sm?s to first token"))
        expect(part(turn, "note")).to_have_text("Cut off at the token limit.")

    button(page, "New chat").click()
    expect(page.locator(".turn")).to_have_count(0)
    page.get_by_label("System prompt").clear()
    answer(say(page, "Again", temperature="", top_p="", seed=""))
    assert sent()[-1]["messages"] == as_messages("Again")
    assert sent()[-1].keys() & LABELS.keys() == {"max_tokens"}


def test_only_a_plain_enter_sends_and_a_refusal_keeps_the_message(page):
    sent, box = bodies_sent(page), page.get_by_label("Message")
    say(page, " \n")
    say(page, "one", temperature=3)
    expect(page.get_by_label("Temperature")).to_be_focused()
    page.get_by_label("Temperature").clear()
    page.get_by_label("Max tokens").fill("9000")
    box.press("Shift+Enter")
    box.press_sequentially("two")
    box.dispatch_event("keydown", {"key": "Enter", "isComposing": True})
    expect(box).to_have_value("one\ntwo")

    button(page, "Send").click()
    expect(error := page.locator("#chat-error")).to_contain_text("Max tokens is 9000, more than the context of 8192")
    expect(box).to_have_value("one\ntwo")
    expect(page.locator(".turn")).to_have_count(0)
    assert len(sent()) == 1
    page.get_by_label("Max tokens").fill("900")
    expect(error).to_be_empty()


def test_stop_keeps_the_answer_so_far_and_scrolling_up_is_respected(page, front, quick_worker):
    transcript, sent = page.get_by_role("region", name="Conversation"), bodies_sent(page)

    def gap():
        return transcript.evaluate("(one) => one.scrollHeight - one.clientHeight - one.scrollTop")

    with held(running := engine(quick_worker)):
        turn = say(page, "Tall\n" * 30, seed=1)
        inch(running, lambda: tokens(turn) > 20)
        eventually(lambda: gap() < 2)
        transcript.evaluate("(one) => new Promise((done) => { one.onscrollend = done; one.scrollTop = 0; })")
        before = gap()
        inch(running, lambda: gap() > before)
        assert transcript.evaluate("(one) => one.scrollTop") == 0
        expect(part(turn, "rate")).to_have_text(re.compile(r"[\d.,]*[1-9][\d.,]* tokens/s"))
        button(page, "Stop").click()
        expect(part(turn, "note")).to_have_text("Stopped.")
        eventually(lambda: front.server_load() == 0)
    kept = answer(turn)
    assert kept
    assert content(front.chat("Tall\n" * 30, seed=1, max_tokens=tokens(turn) + 2)).startswith(kept)
    answer(say(page, "More", max_tokens=1))
    assert sent()[-1]["messages"][1] == {"role": "assistant", "content": kept}
    eventually(lambda: gap() < 2)


def test_reasoning_is_shown_apart_and_folds_away(page, front):
    begun = [*as_messages("Hello"), {"role": "assistant", "content": "<think>Well"}]
    fields = {"continue_final_message": True, "add_generation_prompt": False, "thinking_token_budget": 10}
    amend_chats(page, messages=begun, **fields)
    turn = say(page, "Hello", seed=3, max_tokens=30)
    message = front.chat(begun, seed=3, max_tokens=30, **fields)["choices"][0]["message"]
    assert (answer(turn), part(turn, "reasoning").text_content()) == (message["content"], message["reasoning"])
    expect(part(turn, "reasoning")).to_be_visible()
    turn.get_by_text("Reasoning", exact=True).click()
    expect(part(turn, "reasoning")).to_be_hidden()


def test_double_clicks_send_once_and_stop_without_sending_the_draft(page, front, quick_worker):
    sent, box = bodies_sent(page), page.get_by_label("Message")
    page.get_by_label("Seed").fill("1")
    with held(running := engine(quick_worker)):
        box.fill("Hello")
        double_click(button(page, "Send"))
        inch(running, lambda: tokens(page.locator(".turn")))
        box.fill("A draft")
        double_click(button(page, "Stop"))
        expect(part(page, "note")).to_have_text("Stopped.")
        page.keyboard.press("Enter")  # as a second press of Stop would be
        eventually(lambda: front.server_load() == 0)
    expect(box).to_have_value("A draft")
    assert len(sent()) == 1


def test_new_chat_is_not_the_first_stop_and_can_be_undone(page, quick_worker):
    sent = bodies_sent(page)
    first = answer(say(page, "Hello", max_tokens=3, seed=1))
    page.keyboard.press("Tab")
    expect(button(page, "Send")).to_be_focused()
    page.keyboard.press("Enter")
    expect(page.locator(".turn")).to_have_count(1)

    with held(running := engine(quick_worker)):
        turn = say(page, "Go on", max_tokens="")
        inch(running, lambda: tokens(turn))
        double_click(button(page, "New chat"))
        button(page, "New chat").click()
    expect(page.locator(".turn")).to_have_count(0)
    button(page, "Undo").click()
    expect(part(page, "note")).to_have_text(["Cut off at the token limit.", "Stopped."])
    expect(button(page, "Undo")).to_be_hidden()
    second = answer(turn)
    answer(say(page, "More", max_tokens=1))
    history = [message["content"] for message in sent()[-1]["messages"]]
    assert history == ["Hello", first, "Go on", second, "More"]


def test_a_full_chat_says_so_and_offers_a_way_on(page, front):
    sent, error = bodies_sent(page), page.locator("#chat-error")
    make_room = button(page, "Leave out the oldest, and send")
    say(page, "1" * 8200)
    expect(error).to_have_text("This is too long for the model. Shorten it.")
    expect(make_room).to_be_hidden()

    frame = front.chat("1", max_tokens=1)["usage"]["prompt_tokens"] - 1
    answer(turn := say(page, "1" * (8190 - frame), seed=1))
    expect(part(turn, "note")).to_have_text("Cut off, since the chat is full.")
    say(page, "Go on", max_tokens=2)
    expect(error).to_contain_text("This chat is full")
    make_room.click()
    expect(part(page, "note")).to_have_text(["Cut off, since the chat is full.", "Cut off at the token limit."])
    assert sent()[-1]["messages"] == as_messages("Go on")
    expect(part(page, "leftOut").first).to_be_visible()
    expect(error).to_be_empty()

    say(page, "1" * 8200)
    make_room.click()
    expect(error).to_have_text("This is too long for the model. Shorten it.")
    expect(part(page, "leftOut").last).to_be_hidden()


def test_an_answer_that_stands_still_says_that_it_waits(page, quick_worker):
    with held(running := engine(quick_worker)):
        turn = say(page, "Hello", seed=1, max_tokens=1000)
        expect(part(turn, "note")).to_have_text("Waiting for a worker to read the chat…")
        inch(running, lambda: tokens(turn))
        expect(part(turn, "note")).to_have_text("Waiting for a worker…")
        inch(running, lambda: not part(turn, "note").text_content())
        button(page, "Stop").click()


def test_numbers_are_read_as_they_were_meant_or_refused(page):
    sent = bodies_sent(page)
    for name, text in (("max_tokens", "1,000"), ("max_tokens", "1.5"), ("seed", "0x10"), ("top_p", "0,2,")):
        say(page, "Hello", **{name: text})
        expect(field := page.get_by_label(LABELS[name])).to_be_focused()
        assert field.evaluate("(one) => one.validationMessage").startswith("Give a ")
        field.clear()
    page.get_by_label("Temperature").press_sequentially("0,2")
    answer(say(page, "Hello", top_p=" .5 ", max_tokens="\N{FULLWIDTH DIGIT TWO}"))
    (body,) = sent()
    assert [body.get(name) for name in LABELS] == [0.2, 0.5, 2, None]


def test_a_reload_keeps_the_settings_the_model_and_the_draft(page):
    typed = {"Temperature": "0,5", "Seed": "7", "System prompt": "Be brief.", "Message": "A draft"}
    answer(say(page, "Sent", max_tokens=1))
    for label, text in typed.items():
        page.get_by_label(label).fill(text)
    page.get_by_label("Model").select_option(label=ODD_NAME)
    page.reload()
    for label, text in (typed | {"Model": ODD_NAME, "Max tokens": "1", "Top p": ""}).items():
        expect(page.get_by_label(label)).to_have_value(text)
    expect(page.locator(".turn")).to_have_count(0)


def test_open_settings_leave_the_conversation_in_view_on_any_phone(new_tab, front):
    page = opened(new_tab(front.url, PHONE), front.url)
    show_settings(page)
    answer(say(page, "Hello", max_tokens=3))
    for width, height in ((844, 390), (667, 320), (568, 280), (390, 420)):  # the last is upright, with its keyboard
        page.set_viewport_size({"width": width, "height": height})
        assert page.get_by_role("region", name="Conversation").bounding_box()["height"] >= 80
        for control in (page.get_by_label("Temperature"), button(page, "Send")):
            expect(control).to_be_in_viewport()
        assert sideways_overflow(page) == []
