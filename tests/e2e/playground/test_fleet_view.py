"""The fleet view, the `/v1/fleet` that it reads, and services that come and go."""

import contextlib
import re

from playwright.sync_api import expect

from tercet import __version__
from tests.support.playground import (
    answer,
    button,
    content,
    engine,
    held,
    inch,
    opened,
    part,
    say,
    set_hidden,
    shell,
    tokens,
)
from tests.support.processes import eventually

NOTE_PEAK = """(figure) => new MutationObserver(() => (window.peak ||= parseFloat(figure.textContent)))
    .observe(figure, {childList: true})"""  # a rate shows for one poll only, which a slow test could miss


def test_polls_never_overlap_and_pause_while_the_tab_is_hidden(new_tab, front):
    def five_seconds_later():
        page.clock.run_for(5000)
        page.evaluate("fetch('version').then(() => null)")  # by when any earlier request has been seen
        return len(polls)

    page, polls = new_tab(front.url), []
    page.clock.install()
    page.route("**/v1/fleet", lambda route: polls.append(route))
    opened(page, front.url)
    set_hidden(page, False)
    assert five_seconds_later() == 1
    set_hidden(page, True)
    polls[0].continue_()
    expect(page.locator(".worker")).to_have_count(1)
    [worker] = front.http.get("/v1/fleet").json()["workers"]
    expect(page.locator(".worker .source")).to_have_text(f"{worker['checkpoint']} · {worker['fingerprint']}")
    assert five_seconds_later() == 1
    set_hidden(page, False)
    assert five_seconds_later() == 2
    polls[1].continue_()


def test_a_version_shows_its_share(new_tab, front):
    fleet = front.healthy().http.get("/v1/fleet").json() | {"weights": {"chat": {"quick": 1, "other": 7}}}
    (page := new_tab(front.url)).route("**/v1/fleet", lambda route: route.fulfill(json=fleet))
    opened(page, front.url)
    expect(page.locator("#fleet-models")).to_contain_text("12.5% of chat · 1 worker")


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
    with held(shell(quick_worker)):
        with held(shell(render)):
            fickle = start("gateway", *flags).ready()
            eventually(fickle.health)
            page = new_tab(fickle.url)
            page.goto(fickle.url)
            expect(notice := page.locator("#server-notice")).to_contain_text("The server is starting")
            expect(page.get_by_label("Model")).to_have_text("Starting…")
            say(page, "Early")
            expect(error := page.locator("#chat-error")).to_contain_text("The server is starting")
        expect(notice).to_have_text("quick is starting, or waiting for a worker.")
        say(page, "Still early")
        expect(error).to_contain_text("quick is starting")
    expect(notice).to_be_empty()
    expect(error).to_be_empty()

    fickle.healthy()
    expect(page.locator(".worker")).to_have_count(1)
    with held(running := engine(quick_worker)):
        turn = say(page, "Hello", seed=1)
        inch(running, lambda: tokens(turn))
        set_hidden(page, True)
        with held(shell(quick_worker)):
            expect(part(turn, "error")).to_contain_text("worker")
            expect(part(turn, "error")).not_to_contain_text("--")
            set_hidden(page, False)
            expect(left := page.locator("#fleet-news .left")).to_be_visible()
            expect(part(left, "time")).to_be_empty()  # the page was not watching
    assert answer(turn)
    expect(part(page.locator("#fleet-news .joined").last, "time")).to_have_text(re.compile(r"\d\d:\d\d:\d\d"))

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


def test_a_worker_looks_busy_while_it_reads_a_prompt(page, front, quick_worker):
    expect(state := part(page, "state")).to_have_text("ready")
    with held(running := engine(quick_worker)):  # as if its first step were slow
        turn = say(page, "Long " * 200, seed=1)
        expect(state).to_have_text("reading input")
        expect(part(page.locator(".worker.busy"), "running")).to_have_text("1")
        inch(running, lambda: tokens(turn))
        expect(state).to_have_text("busy")
        button(page, "Stop").click()
    expect(state).to_have_text("ready")


def test_the_fleets_figures_follow_the_work(front, quick_worker):
    def fleet():
        return front.http.get("/v1/fleet").json()

    def idle():
        return eventually(lambda: (now := fleet())["in_progress"] == now["workers"][0]["running"] == 0 and now)

    front.healthy().complete("Hi", max_tokens=1)  # whose reply brings the worker's totals up to date
    before = idle()
    usage = front.chat("Hello", max_tokens=9, ignore_eos=True)["usage"]
    (was,), (worker,) = before.pop("workers"), idle()["workers"]
    model = {"name": "quick", "task": "generate", "ready": True, "hidden": False, "renders": 1, "backlog": 0}
    assert (before.pop("weights"), before.pop("open_versions")) == ({}, {})
    assert before == {"version": __version__, "in_progress": 0, "redis": None, "models": [model]}
    assert worker == was | {
        "model": "quick",
        "engine": 0,
        "state": "ready",
        "waiting": 0,
        "pending_prompt_tokens": 0,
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
