"""The page at `/`, driven in Chromium, and the `/v1/fleet` that it reads."""

import contextlib
import json
import re
import time

import psutil
import pytest
from playwright.sync_api import Error, expect

from tercet import __version__
from tests.support.browser import chromium, sideways_overflow, tab
from tests.support.processes import Tercet, as_messages, eventually

ODD_NAME = "<img/src=x/onerror=alert(1)>" + "W" * 60
MARKUP = f'<script>alert(1)</script>  <b onclick="x">&amp;</b>\n\n\t<img src="x"> 🦉 {"W" * 80}'
DESKTOP = {"viewport": {"width": 1280, "height": 720}}
PHONE = {"viewport": {"width": 390, "height": 780}, "is_mobile": True, "has_touch": True}
LABELS = {"temperature": "Temperature", "top_p": "Top p", "max_tokens": "Max tokens", "seed": "Seed"}
NOTE_PEAK = """(figure) => new MutationObserver(() => (window.peak ||= parseFloat(figure.textContent)))
    .observe(figure, {childList: true})"""  # a rate shows for one poll only, which a slow test could miss
CHAT = "**/v1/chat/completions"


@pytest.fixture(scope="module")
def render(tmp_path_factory, quick_model):
    """No worker has its second name."""
    flags = "--served-model-name", "quick", ODD_NAME, "--reasoning-parser", "qwen3"
    with Tercet(tmp_path_factory.mktemp("render"), "render", quick_model, *flags) as process:
        yield process


@pytest.fixture(scope="module")
def front(tmp_path_factory, render, quick_worker):
    flags = "--render", render.address, "--workers", quick_worker.address, "--worker-timeout", 200
    with Tercet(tmp_path_factory.mktemp("front"), "gateway", *flags) as process:
        yield process.healthy()
        assert "Traceback" not in process.log, process.log


@pytest.fixture(scope="module")
def browser():
    with chromium() as launched:
        yield launched


@pytest.fixture
def new_tab(browser):
    with contextlib.ExitStack() as stack:
        yield lambda home, screen=DESKTOP: stack.enter_context(tab(browser, home, **screen))


@pytest.fixture
def page(new_tab, front):
    return opened(new_tab(front.url), front.url)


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


def amend_chats(page, **fields):
    """A random model writes markup, or reasons, only when fields that the page lacks make it."""
    page.unroute(CHAT)
    page.route(CHAT, lambda route: route.continue_(post_data=json.dumps(route.request.post_data_json | fields)))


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


def test_a_conversation_is_the_one_that_the_api_gives(page, front):
    sent, settings = requests_to(page, "/chat/completions"), {"temperature": 0.8, "top_p": 0.9, "seed": 0}
    page.get_by_label("System prompt").fill("Be brief.")
    messages = [{"role": "system", "content": "Be brief."}]
    for text, max_tokens in (("Hello", 40), ("Go on", 25)):
        turn = say(page, text, max_tokens=max_tokens, **settings)
        messages += as_messages(text)
        messages.append({"role": "assistant", "content": answer(turn)})
        assert messages[-1]["content"] == content(front.chat(messages[:-1], max_tokens=max_tokens, **settings))
        assert sent[-1].post_data_json["messages"] == messages[:-1]
        assert tokens(turn) == max_tokens
        expect(part(turn, "wait")).to_have_text(re.compile(r"[\d.]+\sm?s to first token"))
        expect(part(turn, "note")).to_have_text("Cut off at the token limit.")

    button(page, "New chat").click()
    expect(page.locator(".turn")).to_have_count(0)
    page.get_by_label("System prompt").clear()
    answer(say(page, "Again", temperature="", top_p="", seed=""))
    assert sent[-1].post_data_json["messages"] == as_messages("Again")
    assert sent[-1].post_data_json.keys() & LABELS.keys() == {"max_tokens"}


def test_only_a_plain_enter_sends_and_a_refusal_keeps_the_message(page, front):
    sent, box = requests_to(page, "/chat/completions"), page.get_by_label("Message")
    say(page, " \n")
    say(page, "one", temperature=3)
    expect(page.get_by_label("Temperature")).to_be_focused()
    page.get_by_label("Temperature").clear()
    page.get_by_label("Top p").fill("0")
    box.press("Shift+Enter")
    box.press_sequentially("two")
    box.dispatch_event("keydown", {"key": "Enter", "isComposing": True})
    expect(box).to_have_value("one\ntwo")

    button(page, "Send").click()
    refusal = front.http.post("/v1/chat/completions", json={"messages": as_messages("Hi"), "top_p": 0}).json()
    expect(page.locator("#chat-error")).to_have_text(refusal["error"]["message"])
    expect(box).to_have_value("one\ntwo")
    expect(page.locator(".turn")).to_have_count(0)
    assert len(sent) == 1


def test_stop_keeps_the_answer_so_far_and_scrolling_up_is_respected(page, front, quick_worker):
    transcript, sent = page.get_by_role("region", name="Conversation"), requests_to(page, "/chat/completions")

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
    assert sent[-1].post_data_json["messages"][1] == {"role": "assistant", "content": kept}
    eventually(lambda: gap() < 2)


def test_markup_stays_text_and_nothing_overflows_a_phone(new_tab, front):
    page = opened(new_tab(front.url, PHONE), front.url)
    amend_chats(page, structured_outputs={"choice": [MARKUP]}, thinking_token_budget=0)
    turn = say(page, MARKUP)
    assert answer(turn) == part(turn, "answer").inner_text() == part(turn, "prompt").inner_text() == MARKUP

    page.get_by_label("Model").select_option(label=ODD_NAME)
    page.locator("summary", has_text="Settings").click()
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
        with pytest.raises(Error, match="TrustedHTML"):
            page.evaluate("document.body.innerHTML = '<b>'")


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


def test_the_bars_are_the_apis_probabilities(page, front):
    page.get_by_role("link", name="Decisions").click()
    page.get_by_label("Text", exact=True).fill("It broke.")
    for _ in range(2):
        button(page, "Remove question 1").click()
    questions = {
        "1": {"type": "score", "instructions": "How bad?", "criteria": ["fine", "poor", "dire"]},
        "2": {"type": "noul", "instructions": "Is it spam?"},
        "3": {"type": "choice", "instructions": "About?", "criteria": dict.fromkeys(["price", "quality", "speed"])},
    }
    cards = page.locator(".question")
    for index, question in enumerate(questions.values()):
        if index:
            button(page, "Add a question").click()
        part(cards.last, "wording").fill(question["instructions"])
        cards.last.get_by_label("Kind").select_option(question["type"])
        if "criteria" in question:
            part(cards.last, "options").fill("\n".join(question["criteria"]) + "\n")
    button(page, "Decide").click()
    expect(page.locator(".likeliest")).to_have_count(3)

    answers = front.post("/v1/systemone", state="It broke.", questions=questions)["answers"]
    for card, (number, question) in zip(cards.all(), questions.items(), strict=True):
        names, shares = list(question.get("criteria", ["yes", "no"])), list(answers[number]["probabilities"].values())
        expect(part(card, "name")).to_have_text(names)
        expect(part(card, "figure")).to_have_text([f"{share:.1%}" for share in shares])
        expect(part(card.locator(".likeliest"), "name")).to_have_text(names[shares.index(max(shares))])
        drawn = part(card, "bar").evaluate_all(
            "(all) => all.map((bar) => bar.firstChild.offsetWidth / bar.offsetWidth)"
        )
        assert drawn == pytest.approx(shares, abs=0.005)

    part(cards.last, "options").fill("same\nsame")
    expect(page.locator(".likeliest")).to_have_count(0)
    assert part(cards.last, "options").evaluate("(one) => one.validationMessage") == "Two of these lines are the same."
    part(cards.last, "options").clear()
    button(page, "Decide").click()
    expect(page.locator("#decision-error")).to_contain_text(re.compile("Question .3. needs 1 to 26 options"))


def test_polls_never_overlap_and_pause_while_the_tab_is_hidden(new_tab, front):
    def set_hidden(hidden):
        """Headless Chromium shows every tab."""
        page.evaluate(f"Object.defineProperty(document, 'hidden', {{value: {json.dumps(hidden)}, configurable: true}})")
        page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")

    def five_seconds_later():
        page.clock.run_for(5000)
        page.evaluate("fetch('version').then(() => null)")  # by when any earlier request has been seen
        return len(polls)

    page, polls = new_tab(front.url), []
    page.clock.install()
    page.route("**/v1/fleet", lambda route: polls.append(route))
    opened(page, front.url)
    set_hidden(False)
    assert five_seconds_later() == 1
    set_hidden(True)
    polls[0].continue_()
    expect(page.locator(".worker")).to_have_count(1)
    assert five_seconds_later() == 1
    set_hidden(False)
    assert five_seconds_later() == 2
    polls[1].continue_()


def test_the_key_is_asked_for_and_honoured_behind_a_prefix(new_tab, gateway, render, quick_worker, tmp_path):
    tenants = tmp_path / "tenants.yaml"
    tenants.write_text("tenants: {team: {keys: [team-secret]}, ops: {keys: [ops-secret], admin: true}}")
    locked = gateway([render], [quick_worker], "--tenants-file", tenants, "--root-path", "/llm")
    keys = "wrong", "team-secret", "ops-secret"
    statuses = [locked.http.get("/v1/fleet", headers={"Authorization": f"Bearer {key}"}).status_code for key in keys]
    assert statuses == [401, 403, 200]

    def give(key):
        page.get_by_label("API key").fill(key)
        button(page, "Use key").click()

    page = new_tab(home := f"{locked.url}/llm/")
    page.route("**/llm/**", lambda route: route.continue_(url=route.request.url.replace("/llm", "", 1)))  # as a proxy
    sent, polls = requests_to(page, ""), requests_to(page, "/v1/fleet")
    page.goto(home)
    expect(page.get_by_label("API key")).to_be_focused()
    give("team’secret")  # noqa: RUF001
    expect(page.locator("#key-error")).to_contain_text("only plain ASCII")
    give("wrong-secret")
    expect(page.locator("#key-error")).to_have_text("The server does not know that key.")
    assert page.evaluate("sessionStorage.length") == 0

    give(" team-secret ")
    expect(page.get_by_label("API key")).to_be_hidden()
    expect(page.locator("#fleet-note")).to_have_text("Only an admin's key may see the fleet.")
    refused = len(polls)
    with page.expect_request("**/v1/models"):  # which is asked less often than the fleet would be
        expect(page.get_by_label("Model")).to_have_value("quick")
        assert answer(say(page, "Hello", max_tokens=5, seed=1))
    assert locked.metric("tercet:tenant_tokens_total", tenant="team") > 5
    assert len(polls) == refused

    button(page, "Forget key").click()
    give("ops-secret")
    expect(page.locator(".worker")).to_have_count(1)
    page.reload()
    expect(page.locator(".worker")).to_have_count(1)
    assert page.evaluate("[Object.values(sessionStorage), localStorage.length]") == [["ops-secret"], 0]
    assert not any("secret" in request.url for request in sent)


def test_a_server_that_comes_late_fails_and_goes_away(new_tab, start, render, quick_worker):
    flags = (
        "--render",
        render.address,
        "--workers",
        quick_worker.address,
        "--worker-timeout",
        4,
        "--failover-timeout",
        0,
    )
    with held(shell(render), shell(quick_worker)):
        fickle = start("gateway", *flags).ready()
        eventually(fickle.health)
        page = new_tab(fickle.url)
        page.goto(fickle.url)
        expect(notice := page.locator("#server-notice")).to_have_text("Waiting for a model to load.")
        say(page, "Early")
        expect(page.locator("#chat-error")).to_have_text("No model is ready yet.")
    expect(page.get_by_label("Model")).to_have_value("quick")
    expect(notice).to_be_empty()

    fickle.healthy()
    with held(running := engine(quick_worker)):
        turn = say(page, "Hello", seed=1)
        inch(running, lambda: tokens(turn))
        with held(shell(quick_worker)):
            expect(part(turn, "error")).to_contain_text("worker")
    assert answer(turn)

    fickle.healthy()
    with held(running):
        turn = say(page, "Hello again")
        inch(running, lambda: tokens(turn))
        fickle.kill()
    expect(part(turn, "error")).to_have_text("The connection was lost before the answer ended.")
    expect(notice).to_have_text("The gateway does not answer. Trying again.")
    expect(page.locator("#fleet-note")).to_contain_text("This is the last that it said.")


def test_a_killed_worker_leaves_the_fleet_while_the_answer_carries_on(
    new_tab, start, gateway, front, render, quick_model, quick_worker
):
    victim = start("worker", quick_model, "--served-model-name", "quick", "--num-threads", 1)
    settings = {"seed": 7, "max_tokens": 1000}
    undisturbed = front.healthy().chat("Tell me a story.", **settings)
    assert undisturbed["usage"]["completion_tokens"] == 1000

    with held(doomed := engine(victim)):
        with held(shell(quick_worker)):  # so that the answer starts on the one that will die
            pair = gateway([render], [victim, quick_worker], "--worker-timeout", 200)
            page = opened(new_tab(pair.url), pair.url)
            turn = say(page, "Tell me a story.", **settings)
            inch(doomed, lambda: tokens(turn))
            expect(part(page, "running")).to_have_text(["1"])
        expect(part(page, "running")).to_have_text(["1", "0"])
        dying, surviving = (worker["id"] for worker in pair.http.get("/v1/fleet").json()["workers"])
        news = page.get_by_role("log")
        expect(news).to_contain_text(f"Worker 1 ({surviving[:6]}) joined.")

        with held(heir := engine(quick_worker)):
            victim.kill()
            expect(news).to_contain_text(f"Worker 0 ({dying[:6]}) left.")
            expect(card := page.locator(".worker")).to_have_count(1)
            expect(card).to_have_attribute("data-id", surviving)
            at_death = tokens(turn)
            part(card, "rate").evaluate(NOTE_PEAK)
            inch(heir, lambda: tokens(turn) > at_death)
            eventually(lambda: page.evaluate("window.peak > 0"))
            assert 0 < at_death < tokens(turn) < 1000
            expect(part(card, "running")).to_have_text("1")
    assert answer(turn) == content(undisturbed)
    expect(part(turn, "error")).to_be_empty()
    assert pair.metric("tercet:resumed_sequences_total") == 1


def test_the_fleets_figures_follow_the_work(front, quick_worker):
    def fleet():
        return front.http.get("/v1/fleet").json()

    def idle():
        return eventually(lambda: (now := fleet())["in_progress"] == now["workers"][0]["running"] == 0 and now)

    front.healthy().complete("Hi", max_tokens=1)  # whose reply brings the worker's totals up to date
    before = idle()
    usage = front.chat("Hello", max_tokens=9, ignore_eos=True)["usage"]
    (was,), (worker,) = before.pop("workers"), idle()["workers"]
    model = {"name": "quick", "task": "generate", "ready": True, "renders": 1, "backlog": 0}
    assert before == {"version": __version__, "in_progress": 0, "redis": None, "models": [model]}
    assert worker == was | {
        "model": "quick",
        "engine": 0,
        "state": "ready",
        "waiting": 0,
        "kv_cache_usage": 0,
        "prompt_tokens": was["prompt_tokens"] + usage["prompt_tokens"],
        "generated_tokens": was["generated_tokens"] + 9,
    }

    with contextlib.closing(front.stream(prompt="Go", max_tokens=8000, ignore_eos=True)) as stream:
        next(stream)
        with held(engine(quick_worker)):
            busy = fleet()
    (worker,) = busy["workers"]
    assert (busy["in_progress"], worker["running"]) == (1, 1)
    assert 1 <= worker["kv_cache_usage"] * worker["kv_cache_tokens"] <= 8192


def test_the_page_can_be_turned_off(front, gateway, render, quick_worker):
    plain = gateway([render], [quick_worker], "--disable-playground")
    paths = "/", "/playground/main.js", "/playground/none.js", "/playground/..%2Fapp.py", "/v1/fleet"
    assert [front.http.get(path).status_code for path in paths] == [200, 200, 404, 404, 200]
    assert [plain.http.get(path).status_code for path in paths] == [404, 404, 404, 404, 200]
