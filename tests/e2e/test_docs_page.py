"""The page at `/docs`, driven in Chromium."""

from playwright.sync_api import expect

from tests.support.browser import chromium

KEY = "sk-docs-71c0be94d2a5"


def test_the_page_asks_for_a_key_and_calls_a_route_with_nothing_from_another_host(gateway, quick_render, quick_worker):
    front, asked, faults = gateway([quick_render], [quick_worker], "--api-key", KEY), [], []
    with chromium() as browser:
        page = browser.new_page()
        page.on("request", lambda request: asked.append(request.url))
        page.on("pageerror", lambda error: faults.append(error.stack))
        page.on("console", lambda message: "401" in message.text or faults.append(message.text))
        page.goto(f"{front.url}/docs/")
        page.get_by_label("API key").fill("wrong")
        page.keyboard.press("Enter")
        expect(page.get_by_role("alert")).to_contain_text("does not know")
        page.get_by_label("API key").fill(KEY)
        page.keyboard.press("Enter")
        page.locator('[data-path="/v1/models"]').click()
        page.get_by_role("button", name="Try it out").click()
        page.get_by_role("button", name="Execute").click()
        expect(page.locator(".live-responses-table")).to_contain_text('"owned_by": "tercet"')
    assert [url for url in asked if not url.startswith(front.url)] == faults == []
