"""Versions by weight, behind two gateways that share a fleet file and Redis."""

import contextlib
import itertools
import json
from collections import Counter

import anthropic
import openai
import pytest

from tercet.cli import status
from tercet.cli.batch import main as batch
from tests.support.conversations import Chat, assert_none_moved, steady_chats
from tests.support.models import save_quick_chat_model
from tests.support.processes import ACL_COMMANDS, Redis, Tercet, eventually

OLD, NEW = "quick", "quick@v2"


class Rollout:
    def __init__(self, folder, stack, old_render, old_worker):
        model = save_quick_chat_model(folder / "new", seed=1)
        self.start = lambda *arguments: stack.enter_context(Tercet(folder, *arguments))
        self.worker = self.start("worker", model, "--served-model-name", NEW)
        self.render = self.start("render", model, "--served-model-name", NEW)
        self.redis, self.files = stack.enter_context(Redis(folder)), [folder / "one.yaml", folder / "other.yaml"]
        self.redis.client.execute_command(f"ACL SETUSER default resetkeys ~tercet:* -@all {ACL_COMMANDS} +acl +keys")
        flags, self.fronts = ("--render", old_render.address, "--workers", old_worker.address), []
        for file in self.files:
            file.write_text("weights:\n")
            self.fronts.append(self.start("gateway", *flags, "--fleet-file", file, "--redis-url", self.redis.url))
        for process in self.worker, self.render:
            process.ready()
        for front in self.fronts:
            front.healthy()

    def weigh(self, weights, count=2):
        """Tells that many of the gateways."""
        addresses = {"render": [self.render.address], "workers": [self.worker.address]} if NEW in weights else {}
        for file in self.files[:count]:
            file.write_text(json.dumps({"weights": {"quick": weights} if weights else {}, **addresses}))

        def applied(front):
            fleet = front.http.get("/v1/fleet").json()
            ready = {model["name"] for model in fleet["models"] if model["ready"]}
            is_open = count < 2 or fleet["open_versions"].get("quick", []) == [one for one in weights if weights[one]]
            return fleet["weights"].get("quick", {}) == weights and ready == {OLD, *weights} and is_open

        eventually(lambda: all(map(applied, self.fronts[:count])), 120)


@pytest.fixture(scope="module")
def rollout(tmp_path_factory, quick_render, quick_worker):
    with contextlib.ExitStack() as stack:
        rollout = Rollout(tmp_path_factory.mktemp("canary"), stack, quick_render, quick_worker)
        yield rollout
        assert "Traceback" not in "".join(front.log for front in rollout.fronts)


def first_versions(fronts, count, **options):
    return [Chat(fronts, f"Question {number}", **options).turn() for number in range(count)]


def test_a_canary_goes_forward_and_back_under_streams_and_no_conversation_moves(rollout):
    rollout.weigh({})
    fronts, held = rollout.fronts, []
    with steady_chats(fronts) as chats:
        rollout.weigh({OLD: 0, NEW: 100}, count=1)  # the other gateway could not go on with its conversations
        held += [Chat(fronts, f"Early {number}") for number in range(4)]
        assert {chat.turn() for chat in held} == {OLD}
        for weights in ({OLD: 90, NEW: 10}, {OLD: 0, NEW: 100}, {OLD: 100, NEW: 0}):
            rollout.weigh(weights)
            # The same few openings in every phase, so only their replies tell the conversations apart.
            begun = [Chat(fronts, f"Question {number}") for number in range(100 if weights.get(NEW) == 10 else 4)]
            counts = Counter(chat.turn() for chat in begun)
            if weights.get(NEW) == 10:
                assert 3 <= counts[NEW] <= 20
            else:
                assert set(counts) == {NEW if weights.get(NEW) else OLD}
            held += [*begun[:4], *[chat for chat in begun if chat.versions == [NEW]][:4]]
            for chat in dict.fromkeys(held):
                chat.turn()
    assert_none_moved(held + chats)
    assert len({fingerprint for chat in held for fingerprint in chat.fingerprints}) == 2

    on_canary = next(chat for chat in held if NEW in chat.versions)
    with steady_chats(fronts):
        rollout.weigh({OLD: 100})
    assert on_canary.turn() == OLD


def test_a_request_pins_a_version_by_name_or_header_and_its_conversation_follows(rollout):
    rollout.weigh({OLD: 100, NEW: 0})
    chat = Chat(rollout.fronts, "Pinned")
    pins = [{}, {"model": NEW}, {}, {"headers": {"X-Model-Version": OLD}}, {}]
    assert [chat.turn(**pin) for pin in pins] == [OLD, NEW, NEW, OLD, OLD]
    refused = rollout.fronts[0].http.post("/v1/completions", json={"prompt": "a"}, headers={"X-Model-Version": "v2"})
    assert (refused.status_code, f"It has: {OLD}, {NEW}." in refused.text) == (404, True)


def test_the_sdks_conversations_stay_in_every_dialect(rollout):
    def by_messages(front, history):
        client = anthropic.Anthropic(base_url=front.url, api_key="none", max_retries=0)
        history.append({"role": "user", "content": f"Go on {len(history)}"})
        reply = client.messages.create(model=OLD, max_tokens=6, messages=history)
        history.append({"role": "assistant", "content": reply.content})
        return reply.model

    def by_responses(front, ids, **options):
        client = openai.OpenAI(base_url=f"{front.url}/v1", api_key="none", max_retries=0)
        earlier = {"previous_response_id": ids[-1]} if ids else {}
        reply = client.responses.create(model=OLD, input="Go on", max_output_tokens=6, **earlier, **options)
        eventually(lambda: client.responses.retrieve(reply.id).status != "in_progress")
        ids.append(reply.id)
        return reply.model

    def by_session(front, prompts):
        prompts.append(f"Part {len(prompts)}")
        body = {"prompt": prompts[-1], "max_tokens": 1}
        return front.http.post("/v1/completions", json=body, headers={"X-Session-Id": "one"}).json()["model"]

    ways = by_messages, by_responses, lambda *given: by_responses(*given, background=True), by_session
    states, found = [[] for _ in ways], []
    for front, weights in zip(rollout.fronts, ({OLD: 0, NEW: 1}, {OLD: 1, NEW: 0}), strict=True):
        rollout.weigh(weights)
        found += [ask(front, state) for ask, state in zip(ways, states, strict=True)]
    assert found == [NEW] * 8


def test_token_ids_go_to_the_heaviest_version_and_operators_see_the_weights(rollout, capsys):
    rollout.weigh({OLD: 45, NEW: 55})
    front = rollout.fronts[0]
    assert {front.complete([number], max_tokens=1)["model"] for number in range(10, 22)} == {NEW}
    assert {front.complete(str(number), max_tokens=1)["model"] for number in range(12)} == {OLD, NEW}
    assert [card["id"] for card in front.http.get("/v1/models").json()["data"]] == [OLD, NEW]
    assert front.http.get("/v1/models/quick").json()["weights"] == {OLD: 45, NEW: 55}
    assert front.metric("tercet:version_weight", model_name=NEW, name=OLD) == 0.55
    assert status.run(["--url", front.url, "--interval", "0.01"]) == 0
    assert f"quick {OLD} 45% open quick {NEW} 55% open" in " ".join(capsys.readouterr().out.split())


def test_a_batch_run_keeps_no_result_of_a_canary_that_is_rolled_back(rollout, tmp_path):
    def models(weights):
        rollout.weigh(weights)
        assert batch.run(["-i", str(source), "-o", str(output), "--url", rollout.fronts[0].url]) == 0
        return {json.loads(line)["response"]["body"]["model"] for line in output.read_text().splitlines()}

    source, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    bodies = ({"model": OLD, "prompt": str(number), "max_tokens": 1} for number in range(12))
    lines = ({"custom_id": body["prompt"], "method": "POST", "url": "/v1/completions", "body": body} for body in bodies)
    source.write_text("\n".join(map(json.dumps, lines)))
    assert (models({OLD: 55, NEW: 45}), models({OLD: 100, NEW: 0})) == ({OLD, NEW}, {OLD})


def test_a_mistake_in_the_file_leaves_the_weights_as_they_were(rollout):
    rollout.weigh({OLD: 0, NEW: 100})
    for file in rollout.files:
        file.write_text("weights:\n  quick:\n    quick: ninety\n")
    eventually(lambda: all(front.metric("tercet:fleet_file_stale") for front in rollout.fronts))
    assert "weights, quick, quick: a weight is a number" in rollout.fronts[0].log
    assert set(first_versions(rollout.fronts, 3)) == {NEW}
    rollout.weigh({OLD: 100, NEW: 0})
    assert rollout.fronts[0].metric("tercet:fleet_file_stale") == 0


def test_conversations_outlast_an_outage_of_redis_and_reach_it_afterwards(rollout):
    rollout.weigh({OLD: 0, NEW: 100})
    rollout.redis.kill()
    chat = Chat(rollout.fronts[:1], "In the outage")
    assert chat.turn() == NEW
    rollout.weigh({OLD: 100, NEW: 0})
    assert chat.turn() == NEW
    rollout.redis.start()
    eventually(lambda: rollout.redis.client.keys("tercet:v1:conversations:*"))
    chat.fronts = itertools.cycle(rollout.fronts[1:])
    assert chat.turn() == NEW


def test_a_conversation_waits_out_a_crash_of_its_version_and_moves_once_that_is_stopped(rollout):
    rollout.weigh({OLD: 1, NEW: 1000})
    chat, front = Chat(rollout.fronts[:1], "Crash"), rollout.fronts[0]
    assert chat.turn() == NEW
    rollout.worker.kill()
    eventually(lambda: front.metric("tercet:workers", model_name=NEW) == 0)
    body = {"messages": [*chat.messages, {"role": "user", "content": "And?"}], "max_tokens": 1}
    assert front.http.post("/v1/chat/completions", json=body).status_code == 503
    assert set(first_versions([front], 3)) == {OLD}
    assert front.http.get("/health", params={"model": OLD}).status_code == 200
    rollout.worker.start()
    rollout.weigh({OLD: 1, NEW: 1000})
    assert chat.turn() == NEW
    with steady_chats(rollout.fronts):  # as when a chart is rolled back: the Pods go before the file changes
        rollout.worker.popen.terminate()
        assert rollout.worker.popen.wait(100) == 0
    assert chat.turn() == OLD
