"""The key: asking for it, using it and forgetting it."""

import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from playwright.sync_api import expect

from tests.support.playground import answer, bodies_sent, button, engine, give_key, held, requests_to, say
from tests.support.processes import Tercet, as_messages, eventually


@pytest.fixture(scope="module")
def locked(tmp_path_factory, render, quick_worker):
    folder = tmp_path_factory.mktemp("locked")
    tenants = "tenants: {team: {keys: [team-secret]}, ops: {keys: [ops-secret], admin: true}}"
    (folder / "tenants.yaml").write_text(tenants)
    flags = "--render", render.address, "--workers", quick_worker.address, "--worker-timeout", 200
    with Tercet(folder, "gateway", *flags, "--tenants-file", "tenants.yaml", "--root-path", "/llm") as process:
        process.http.headers["Authorization"] = "Bearer ops-secret"
        yield process.healthy()


class PrefixProxy(BaseHTTPRequestHandler):
    def do_GET(self):
        headers = {name: self.headers.get(name, "") for name in ("Authorization", "Content-Type")}
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        reply = self.server.http.request(self.command, self.path.removeprefix("/llm"), content=body, headers=headers)
        self.send_response(reply.status_code)
        self.send_header("Content-Type", reply.headers["Content-Type"])
        self.end_headers()
        self.wfile.write(reply.content)

    do_POST = do_GET


@pytest.fixture
def home(locked):
    """The page's address behind a proxy."""
    with ThreadingHTTPServer(("127.0.0.1", 0), PrefixProxy) as proxy:
        proxy.http = locked.http
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{proxy.server_port}/llm/"
        proxy.shutdown()


def test_the_key_is_asked_for_and_honoured_behind_a_prefix(locked, home, new_tab):
    keys = "wrong", "team-secret", "ops-secret"
    statuses = [locked.http.get("/v1/fleet", headers={"Authorization": f"Bearer {key}"}).status_code for key in keys]
    assert statuses == [401, 403, 200]

    page = new_tab(home)
    sent, polls, chats = (requests_to(page, path) for path in ("", "/v1/fleet", "/chat/completions"))
    page.goto(home)
    expect(page.get_by_label("API key")).to_be_focused()
    give_key(page, "team’secret")  # noqa: RUF001
    expect(page.locator("#key-error")).to_contain_text("only plain ASCII")
    give_key(page, "wrong-secret")
    expect(page.locator("#key-error")).to_have_text("The server does not know that key.")
    assert page.evaluate("sessionStorage.length") == 0

    give_key(page, " team-secret ")
    expect(page.get_by_label("API key")).to_be_hidden()
    expect(page.locator("#fleet-note")).to_have_text("Only an admin's key may see the fleet.")
    refused = len(polls)
    with page.expect_request("**/v1/models"):  # which is asked less often than the fleet would be
        expect(page.get_by_label("Model")).to_have_value("quick")
        assert answer(say(page, "Hello", max_tokens=5, seed=1))
    assert chats[0].headers["authorization"] == "Bearer team-secret"
    assert len(polls) == refused

    button(page, "Forget key").click()
    give_key(page, "ops-secret")
    expect(page.locator(".worker")).to_have_count(1)
    page.reload()
    expect(page.locator(".worker")).to_have_count(1)
    assert page.evaluate("[Object.values(sessionStorage), localStorage.length]") == [["ops-secret"], 0]
    assert not any("secret" in request.url for request in sent)


def test_the_key_form_leaves_the_focus_with_a_user_who_is_typing(new_tab, locked):
    page, calls = new_tab(locked.url), []
    page.route("**/v1/*", lambda route: calls.append(route))
    page.goto(locked.url)
    (box := page.get_by_label("Message")).press_sequentially("Hel")
    eventually(lambda: box.input_value() and len(calls) == 2)
    for call in calls:
        call.continue_()
    page.unroute("**/v1/*")
    expect(page.get_by_label("API key")).to_be_visible()
    page.keyboard.type("lo")
    expect(page.get_by_label("API key")).to_have_value("")

    give_key(page, "wrong-secret")
    expect(error := page.locator("#key-error")).not_to_be_empty()
    page.keyboard.type("team-secret")
    expect(error).to_be_empty()
    page.keyboard.press("Enter")
    expect(box).to_be_focused()
    expect(box).to_have_value("Hello")


def test_forgetting_the_key_leaves_a_clean_page(new_tab, locked, quick_worker):
    page = new_tab(locked.url)
    page.goto(locked.url)
    sent = bodies_sent(page)
    give_key(page, "ops-secret")
    page.get_by_label("System prompt").fill("private system prompt")
    answer(say(page, "private and cleared", max_tokens=2))
    button(page, "New chat").click()
    with held(engine(quick_worker)):
        say(page, "private and running")
        page.get_by_label("Message").fill("private draft")
        page.get_by_role("link", name="Decisions").click()
        page.get_by_label("Text", exact=True).fill("private text")
        button(page, "Remove question 1").click()
        button(page, "Decide").click()
        eventually(lambda: locked.server_load() == 2)
        button(page, "Forget key").click()
        eventually(lambda: locked.server_load() == 0)
    expect(page.get_by_label("API key")).to_be_focused()
    values = page.locator("input, textarea").evaluate_all("(all) => all.map((one) => one.value)")
    assert not re.search("private|quick", page.content() + str(values))
    assert page.evaluate("sessionStorage.length") == 0
    expect(page.locator(".undo:not([hidden])")).to_have_count(0)

    give_key(page, "team-secret")
    page.get_by_role("link", name="Chat").click()
    answer(say(page, "Hello", max_tokens=1))
    assert sent()[-1]["messages"] == as_messages("Hello")


def test_a_chat_does_not_pass_to_the_key_that_follows_a_revoked_one(new_tab, locked):
    page = new_tab(locked.url)
    page.goto(locked.url)
    give_key(page, "team-secret")
    answer(say(page, "Hello", max_tokens=1))
    page.route("**/v1/models", lambda route: route.fulfill(status=401), times=1)
    expect(page.locator("#key-error")).to_contain_text("no longer accepts")
    give_key(page, "ops-secret")
    expect(page.locator(".turn")).to_have_count(0)
    expect(button(page, "Undo")).to_be_visible()
