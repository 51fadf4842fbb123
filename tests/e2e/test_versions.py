"""Two versions of a model side by side, as in a rollout, behind two gateways."""

import itertools
import signal

import pytest
from transformers import AutoModelForCausalLM

from tercet.cli import status
from tests.support.adapters import save_adapter
from tests.support.load import under_load
from tests.support.models import CHAT_MODEL, save_quick_chat_model
from tests.support.processes import QUICK, eventually, free_port

SEEDED = {"prompt": "Once", "max_tokens": 6, "seed": 1, "ignore_eos": True}


@pytest.fixture(scope="module")
def new_model(tmp_path_factory):
    return save_quick_chat_model(tmp_path_factory.mktemp("new"), seed=1)


def with_workers(count, *fronts):
    eventually(lambda: all(front.metric("tercet:workers") == count for front in fronts), 240)


def reply(front, **body):
    whole = front.post("/v1/completions", **SEEDED | body)
    return whole["system_fingerprint"], whole["choices"][0]["text"]


def replies(*fronts, **body):
    return {reply(front, **body) for front in fronts for _ in range(6)}


def changes(answers):
    return [answer for answer, _ in itertools.groupby(answers)]


def test_an_upgrade_and_its_rollback_each_switch_once_and_fail_nothing(
    start, gateway, quick_model, new_model, quick_render, tmp_path, capsys
):
    """Each version has its own adapter under the name `sql`, too."""
    for seed, model in enumerate([quick_model, new_model]):
        save_adapter(AutoModelForCausalLM.from_pretrained(model), tmp_path / f"sql{seed}", seed)
    flags = *QUICK, "--shutdown-timeout", 200
    old, port = start("worker", quick_model, *flags, "--lora-modules", "sql=sql0").ready(), free_port()
    addresses = [old.address, f"127.0.0.1:{port}"]
    first = start("gateway", "--render", quick_render.address, "--workers", *addresses).healthy()
    [before], [sql_before] = replies(first), replies(first, model="sql")

    new = start("worker", new_model, *flags, "--lora-modules", "sql=sql1", port=port)
    with_workers(2, first)
    second = gateway([quick_render], [new, old])  # it never saw the old version alone
    assert (replies(first, second), replies(first, second, model="sql")) == ({before}, {sql_before})
    assert first.metric("tercet:standby_workers") == 1
    shown = first.http.get("/v1/fleet").json()["workers"]
    sources = [(worker["state"], worker["checkpoint"], worker["revision"]) for worker in shown]
    assert sources == [("ready", str(quick_model), None), ("standby", str(new_model), None)]
    assert shown[0]["fingerprint"] != shown[1]["fingerprint"]
    assert status.run(["--url", first.url, "--interval", "0.01"]) == 0
    table = " ".join(capsys.readouterr().out.split())
    for one in shown:
        assert f"{one['fingerprint']} 1 - {one['checkpoint']}" in table
        assert f"{one['id']} {one['fingerprint']} {one['state']}" in table
        assert first.metric("tercet:worker_info", checkpoint=one["checkpoint"], fingerprint=one["fingerprint"]) == 1

    begun = first.stream(**SEEDED | {"max_tokens": 1500})
    next(begun)
    with under_load(lambda: reply(first), lambda: reply(second), lambda: reply(first, model="sql")) as answers:
        old.popen.terminate()
        assert {event["system_fingerprint"] for event in begun} == {before[0]}
        assert old.popen.wait(100) == 0
        [after], [sql_after] = replies(first, second), replies(first, second, model="sql")
    assert list(map(changes, answers)) == [[before, after], [before, after], [sql_before, sql_after]]
    assert len({part for whole in (before, after, sql_before, sql_after) for part in whole}) == 8

    old.start()
    with_workers(2, first, second)
    assert replies(first, second, gateway([quick_render], [old, new])) == {after}
    with under_load(lambda: reply(second), lambda: reply(first, model="sql")) as answers:
        new.popen.terminate()
        assert new.popen.wait(100) == 0
    assert list(map(changes, answers)) == [[after, before], [sql_after, sql_before]]
    assert "Traceback" not in first.log + second.log


def test_a_checkpoint_from_the_hub_shows_its_commit(server, chat_folder):
    shown = {(one["checkpoint"], one["revision"]) for one in server.http.get("/v1/fleet").json()["workers"]}
    assert shown == {(CHAT_MODEL, chat_folder.name)}


def test_one_text_has_one_vector_until_its_weights_are_gone(start, gateway, quick_model, new_model):
    embed = *QUICK, "--convert", "embed"
    workers = [start("worker", model, *embed) for model in (quick_model, new_model)]
    render = start("render", quick_model, *embed)
    for worker in workers:
        worker.ready()
    fronts = gateway([render], workers), gateway([render], workers[::-1])

    def vectors():
        bodies = [front.post("/v1/embeddings", input="tea") for front in fronts * 8]
        return {(body["system_fingerprint"], tuple(body["data"][0]["embedding"])) for body in bodies}

    with_workers(2, *fronts)
    [before] = vectors()
    workers[0].kill()
    with_workers(1, *fronts)
    [alone] = vectors()
    workers[0].start()
    with_workers(2, *fronts)
    assert vectors() == {alone}, "a worker that returns does not take the requests back"
    workers[1].kill()
    [other] = vectors()
    assert before in (alone, other)
    assert (alone[0] != other[0], alone[1] != other[1]) == (True, True)


def test_a_reply_that_loses_its_worker_goes_on_with_the_same_numerics_and_names_any_others(
    start, gateway, quick_model, quick_render, quick_worker
):
    doomed, unlike = start("worker", quick_model, *QUICK), start("worker", quick_model, *QUICK, "--dtype", "float32")
    others = [quick_worker.ready(), unlike.ready()]
    try:
        for worker in others:  # so that the replies begin on the one that will die
            worker.popen.send_signal(signal.SIGSTOP)
        doomed.ready()
        with_twin = gateway([quick_render], [doomed, *others], "--worker-timeout", 100)
        without = gateway([quick_render], [doomed, unlike], "--worker-timeout", 100)
        streams = [front.stream(**SEEDED | {"max_tokens": 1000}) for front in [with_twin] * 4 + [without]]
        [begun] = {next(stream)["system_fingerprint"] for stream in streams}
        doomed.descendants()[0].suspend()
    finally:
        for worker in others:
            worker.popen.send_signal(signal.SIGCONT)
    with_workers(3, with_twin)
    doomed.kill()
    *kept, moved = (changes([begun, *(event["system_fingerprint"] for event in stream)]) for stream in streams)
    assert (kept, with_twin.metric("tercet:failovers_total")) == ([[begun]] * 4, 4)
    [(_, model, numerics), (_, later_model, later_numerics)] = (fingerprint.split("_") for fingerprint in moved)
    assert (model == later_model, numerics == later_numerics) == (True, False)


def test_a_model_that_is_still_loading_is_worth_asking_for_again(start, quick_render, quick_worker):
    def statuses(*expected):
        addresses = "--render", quick_render.address, "--workers", quick_worker.address
        front = start("gateway", *addresses, "--expected-models", *expected).healthy()
        bodies = [SEEDED | {"model": name} for name in ("quick", "later", "an adapter of it", None)]
        found = [front.http.post("/v1/completions", json=body).status_code for body in bodies]
        return [*found, front.http.post("/v1/embeddings", json={"input": "tea"}).status_code]

    assert statuses("later", "quick") == [200, 503, 503, 503, 503]
    assert statuses("quick") == [200, 404, 404, 200, 501]
