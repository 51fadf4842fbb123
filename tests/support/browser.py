"""A headless browser, and a tab that notes whatever a page should never do."""

import contextlib
import shutil

from playwright.sync_api import expect, sync_playwright

_TIMEOUT_MS = 60_000  # guards against a hang, and is no measure of speed
_QUIET = "--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"

expect.set_options(timeout=_TIMEOUT_MS)


@contextlib.contextmanager
def chromium():
    """Leave this before an asyncio test runs: until then, Playwright's event loop occupies the thread."""
    path = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    assert path, "Chromium is not on PATH; scripts/install-tools unpacks one."
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=path, args=_QUIET) as browser:
        yield browser


@contextlib.contextmanager
def firefox(path):
    """An ordinary Firefox, driven over WebDriver BiDi."""
    with sync_playwright() as driver, driver.firefox.launch(executable_path=path, channel="moz-firefox") as browser:
        yield browser


@contextlib.contextmanager
def tab(browser, home, **options):
    """A page with storage of its own, not yet opened. It may ask for nothing outside `home`, and log no error."""
    faults = []

    def heard(message):
        # Chromium logs each refused or failed call to the API, however well the page handles it.
        handled = message.text.startswith("Failed to load resource") and "/v1/" in message.location["url"]
        if message.type in ("error", "warning") and not handled:
            faults.append(message.text)  # violations of the content security policy are among these

    with contextlib.closing(browser.new_context(reduced_motion="reduce", **options)) as context:
        context.set_default_timeout(_TIMEOUT_MS)
        page = context.new_page()
        page.on("console", heard)
        page.on("pageerror", lambda error: faults.append(error.stack))
        page.on("request", lambda request: request.url.startswith(home) or faults.append(request.url))
        yield page
    assert faults == []


def sideways_overflow(page):
    """The elements that reach past the window's edge, or that scroll sideways."""
    return page.evaluate(
        """() => [...document.querySelectorAll("html, body, body *")]
            .filter((one) => one.checkVisibility()
                && (one.getBoundingClientRect().right > document.documentElement.clientWidth + 0.5
                || getComputedStyle(one).overflowX === "auto" && one.scrollWidth > one.clientWidth))
            .map((one) => one.cloneNode().outerHTML)"""
    )
