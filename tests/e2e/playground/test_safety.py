"""Text stays text, and the page can be turned off."""

import contextlib

import pytest
from playwright.sync_api import Error, expect

from tests.support.browser import sideways_overflow
from tests.support.playground import (
    ODD_NAME,
    PHONE,
    amend_chats,
    answer,
    button,
    opened,
    part,
    say,
    show_settings,
)

MARKUP = f'<script>alert(1)</script>  <b onclick="x">&amp;</b>\n\n\t<img src="x"> 🦉 {"W" * 80}'


def test_markup_stays_text_and_nothing_overflows_a_phone(new_tab, front):
    page = opened(new_tab(front.url, PHONE), front.url)
    amend_chats(page, structured_outputs={"choice": [MARKUP]}, thinking_token_budget=0)
    turn = say(page, MARKUP)
    assert answer(turn) == part(turn, "answer").inner_text() == part(turn, "prompt").inner_text() == MARKUP

    page.get_by_label("Model").select_option(label=ODD_NAME)
    show_settings(page)
    say(page, "Hello")
    expect(page.locator("#chat-error")).to_contain_text(ODD_NAME)
    assert sideways_overflow(page) == []

    page.get_by_label("Model").select_option("quick")
    page.get_by_role("link", name="Decisions").click()
    page.get_by_label("Options, one a line").fill(f"{ODD_NAME}\n__proto__")
    button(page, "Decide").click()
    expect(page.locator(".likeliest")).to_have_count(3)
    expect(part(page.locator(".question").first, "name")).to_have_text([ODD_NAME, "__proto__"])
    assert sideways_overflow(page) == []

    page.get_by_role("link", name="Fleet").click()
    expect(page.locator(".worker")).to_be_visible()
    assert sideways_overflow(page) == []
    expect(page.locator("body script, main img, select img, [onclick]")).to_have_count(0)


def test_the_browser_would_refuse_to_make_markup_of_any_string(browser, front):
    with contextlib.closing(browser.new_page()) as page:
        page.goto(front.url)
        with pytest.raises(Error, match=r"TrustedHTML|Sink type mismatch"):
            page.evaluate("document.body.innerHTML = '<b>'")


def test_the_page_can_be_turned_off(front, gateway, render, quick_worker):
    plain = gateway([render], [quick_worker], "--disable-playground")
    paths = "/", "/playground/main.js", "/playground/none.js", "/playground/..%2Fapp.py", "/v1/fleet"
    assert [front.http.get(path).status_code for path in paths] == [200, 200, 404, 404, 200]
    assert [plain.http.get(path).status_code for path in paths] == [404, 404, 404, 404, 200]
