"""What a user does on the playground's page, and ways to hold its services still."""

import base64
import contextlib
import json
import re
import time

import psutil
from playwright.sync_api import expect

from tests.support.processes import eventually

ODD_NAME = "<img/src=x/onerror=alert(1)>" + "W" * 60
DESKTOP = {"viewport": {"width": 1280, "height": 720}}
PHONE = {"viewport": {"width": 390, "height": 780}, "is_mobile": True, "has_touch": True}
LABELS = {"temperature": "Temperature", "top_p": "Top p", "max_tokens": "Max tokens", "seed": "Seed"}
_CLICK_AGAIN = """(point) => document.elementFromPoint(...point)
    .dispatchEvent(new MouseEvent("click", {bubbles: true, cancelable: true, detail: 2}))"""
_NOTE_BODIES = """() => {
    const real = fetch;
    window.bodies = [];
    window.fetch = (path, options) => (options.body && bodies.push(options.body), real(path, options));
}"""
_AMEND_CHATS = """(fields) => {
    const real = fetch, amended = ({body}) => JSON.stringify({...JSON.parse(body), ...fields});
    window.fetch = (path, options) => real(path, /chat/.test(path) ? {...options, body: amended(options)} : options);
}"""
_HAND_OVER = """(target, [how, files, texts]) => {
    const data = new DataTransfer(), options = {bubbles: true, cancelable: true};
    for (const [name, type, base64] of files) {
        data.items.add(new File([Uint8Array.from(atob(base64), (one) => one.charCodeAt())], name, {type}));
    }
    for (const [type, text] of Object.entries(texts)) data.setData(type, text);
    const events = how === "paste" ? [new ClipboardEvent(how, {...options, clipboardData: data})]
        : ["dragenter", "dragover", "drop"].map((type) => new DragEvent(type, {...options, dataTransfer: data}));
    return !events.map((event) => target.dispatchEvent(event)).at(-1);
}"""


def opened(page, url):
    page.goto(url)
    expect(page.get_by_label("Model")).to_have_value("quick")
    return page


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def part(scope, name):
    return scope.locator(f"[data-part={name}]")


def say(page, text, **settings):
    for name, value in settings.items():
        page.get_by_label(LABELS[name]).fill(str(value))
    page.get_by_label("Message").fill(text)
    page.get_by_label("Message").press("Enter")
    return page.locator(".turn").last


def upload(name, content, media_type="application/octet-stream"):
    return {"name": name, "mimeType": media_type, "buffer": content}


def attach(page, *files):
    with page.expect_file_chooser() as chooser:
        button(page, "Attach").click()
    chooser.value.set_files(files)


def hand_over(target, how, *files, texts=None):
    """`how` is "paste" or "drop". Returns whether the page kept the browser from doing what it would."""
    listed = [[file["name"], file["mimeType"], base64.b64encode(file["buffer"]).decode()] for file in files]
    return target.evaluate(_HAND_OVER, [how, listed, texts or {}])


def answer(turn):
    expect(turn).not_to_have_attribute("aria-busy", "true")
    return part(turn, "answer").text_content()


def tokens(turn):
    return int(re.sub(r"\D", "", part(turn, "count").text_content()) or 0)


def content(reply):
    return reply["choices"][0]["message"]["content"]


def requests_to(page, path):
    sent = []
    page.on("request", lambda request: request.url.endswith(path) and sent.append(request))
    return sent


def bodies_sent(page):
    """Returns a function that gives the bodies posted since. Firefox's driver cannot read or change a request's."""
    page.evaluate(_NOTE_BODIES)
    return lambda: [json.loads(body) for body in page.evaluate("bodies")]


def amend_chats(page, **fields):
    """A random model writes markup, or reasons, only when fields that the page lacks make it."""
    page.evaluate(_AMEND_CHATS, fields)


def double_click(target):
    if target.page.context.browser.browser_type.name == "chromium":
        target.dblclick()
        return
    # Firefox's driver counts every click as a first one, so the second is made in the page.
    target.scroll_into_view_if_needed()
    box = target.bounding_box()
    target.click()
    target.page.evaluate(_CLICK_AGAIN, [box["x"] + box["width"] / 2, box["y"] + box["height"] / 2])


def give_key(page, key):
    page.get_by_label("API key").fill(key)
    button(page, "Use key").click()


def set_hidden(page, hidden):
    """A headless browser shows every tab."""
    page.evaluate(f"Object.defineProperty(document, 'hidden', {{value: {json.dumps(hidden)}, configurable: true}})")
    page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")


def show_settings(page):
    page.locator("summary", has_text="Settings").click()


@contextlib.contextmanager
def held(*processes):
    for process in processes:
        process.suspend()
    try:
        yield
    finally:
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.resume()


def shell(service):
    return psutil.Process(service.ready().popen.pid)


def engine(worker):
    return worker.ready().descendants()[0]


def inch(held_engine, until):
    """Lets an engine run a moment at a time, so that an answer cannot end while the test looks at its middle."""

    def moment():
        held_engine.resume()
        time.sleep(0.005)
        held_engine.suspend()
        return until()

    eventually(moment, 60)
