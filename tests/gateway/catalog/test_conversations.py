"""Recognizing a conversation's next turn, and remembering its version."""

import asyncio
import contextlib

import pytest

from tercet.replies.reply import CallDelta, ParsedDelta
from tercet.runtime.settings import HttpSettings
from tercet_gateway.catalog.affinity import Affinity
from tercet_gateway.catalog.conversations import KEYS_PER_TURN, Reply, Turn
from tercet_gateway.protocol.request import Conversation
from tests.gateway.admission.gateways import until


def said(role, content, **rest):
    return {"role": role, "content": content, **rest}


def turn(*messages, scope=b"team", session=""):
    return Turn.of(scope, session, Conversation(list(messages), []))


def picture(url):
    return said("user", [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What is it?"}])


SYSTEM, FIRST, ANSWER = said("system", "It is noon."), said("user", "Hi"), said("assistant", "Hello.")
SECOND, NEXT = said("user", "List the files"), said("user", "Thanks")
CALL = {"id": "a", "function": {"name": "ls", "arguments": '{"path": "é", "all": true}'}}
REPLY = said("assistant", "I will look.", tool_calls=[CALL])


def left_by(earlier, *pieces):
    reply = Reply(earlier.begun)
    for piece in pieces or (
        ParsedDelta("Hm.", "\nI will"),
        ParsedDelta("", " look. ", [CallDelta(0, "ls", '{"all":true,"path":"\\u00e9"}')]),
    ):
        reply.add(piece)
    return {*earlier.start_keys, *earlier.end_keys(reply)}


@pytest.mark.parametrize(
    ("messages", "found"),
    [
        ([SYSTEM, FIRST, ANSWER, SECOND, REPLY, NEXT], [True, True, True]),
        ([said("system", "It is one."), FIRST, ANSWER, SECOND, REPLY, said("tool", "a.txt")], [False, True, False]),
        (
            [
                SYSTEM,
                FIRST,
                ANSWER,
                SECOND,
                said("assistant", "I will look."),
                said("assistant", None, tool_calls=[CALL]),
                NEXT,
            ],
            [True, True, True],
        ),
        (
            [SYSTEM, FIRST, ANSWER, said("user", [{"type": "text", "text": "List the files"}]), REPLY, NEXT],
            [True, True, True],
        ),
        ([SYSTEM, SECOND, REPLY, NEXT], [False, True, False]),
        ([SYSTEM, FIRST, ANSWER, SECOND, said("assistant", "<think>Hm.</think>I wi"), NEXT], [False, False, True]),
        ([SYSTEM, FIRST, ANSWER, NEXT, REPLY, NEXT], [False, False, False]),
    ],
    ids=["as it was", "new system prompt", "reply in two", "text as a part", "trimmed", "reply edited", "another"],
)
def test_the_next_turn_finds_what_the_last_has_left(messages, found):
    left = left_by(turn(SYSTEM, FIRST, ANSWER, SECOND))
    assert [key in left for key in turn(*messages).lookup_keys] == found
    assert left.isdisjoint(turn(*messages, scope=b"strangers").lookup_keys)


def test_a_long_reply_is_found_after_its_question_has_lost_its_context():
    def is_found(text):
        left = left_by(turn(said("user", "Context: ...\nHi")), ParsedDelta("", text))
        return not left.isdisjoint(turn(FIRST, said("assistant", text), NEXT).lookup_keys)

    assert (is_found("As the context says, " * 4), is_found("Yes.")) == (True, False)


def test_agents_that_differ_only_in_their_system_prompts_and_arguments_share_no_key():
    def left(number):
        call = ParsedDelta(calls=[CallDelta(0, "lookup", f'{{"id": {number}}}')])
        return left_by(turn(said("system", f"Task {number}"), said("user", "Begin")), call)

    assert left(1).isdisjoint(left(2))


def test_a_reply_that_the_caller_began_is_found_whole():
    left = left_by(turn(FIRST, said("assistant", "Hel")), ParsedDelta("", "lo."))
    assert left >= set(turn(FIRST, ANSWER, NEXT).lookup_keys) != set()


def test_a_session_is_found_with_none_of_its_history():
    assert left_by(turn(FIRST, session="a")) & set(turn(NEXT, session="a").lookup_keys)
    assert left_by(turn(FIRST, session="a")).isdisjoint(turn(FIRST, session="b").lookup_keys)


def test_the_opening_is_all_that_comes_before_the_first_answer():
    assert turn(SYSTEM, FIRST).opening == turn(SYSTEM, FIRST, ANSWER, SECOND).opening
    assert turn(ANSWER, FIRST).lookup_keys == [], "a greeting is no earlier turn"
    unlike = [
        [FIRST],
        [SYSTEM, FIRST],
        [FIRST, SECOND],
        [ANSWER, FIRST],
        [ANSWER, SECOND],
        [picture("data:a")],
        [picture("data:b")],
    ]
    assert len({turn(*messages).opening for messages in unlike}) == len(unlike)


@contextlib.asynccontextmanager
async def running(**settings):
    task = asyncio.create_task((affinity := Affinity(HttpSettings(**settings))).run())
    try:
        yield affinity
    finally:
        task.cancel()
        await asyncio.wait([task])


@pytest.mark.parametrize("shared", [False, True])
async def test_the_latest_turns_are_remembered_and_no_more_than_twice_as_many(shared, redis):
    settings = {"max_tracked_turns": 10, "redis_url": redis.url if shared else None}
    async with running(**settings) as writer, running(**settings) as other:
        for number in range(55):
            writer.remember([b"%d %d" % (number, part) for part in range(KEYS_PER_TURN)], f"v{number}")
            assert await writer.recall([b"none", b"%d 0" % number, b"0 0"]) == f"v{number}"
        found = await asyncio.gather(*((other if shared else writer).recall([b"%d 3" % one]) for one in range(55)))
    assert found == [None] * 40 + [f"v{number}" for number in range(40, 55)]


async def test_a_burst_of_lookups_is_answered_and_a_full_redis_still_answers(redis):
    async with running(redis_url=redis.url) as writer, running(redis_url=redis.url) as reader:
        writer.remember(keys := [b"%d" % number for number in range(3000)], "v2")
        await until(lambda: redis.client.hlen("tercet:v1:conversations:0") == 3000)
        redis.client.config_set("maxmemory", 1)
        reader.remember([b"refused"], "v1")
        assert set(await asyncio.gather(*(reader.recall([key]) for key in keys))) == {"v2"}
        assert (await reader.recall([b"refused"]), await writer.recall([b"refused"])) == ("v1", None)
