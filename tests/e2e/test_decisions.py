import functools
import itertools
import json
import math
import secrets
import statistics

import pytest
import torch
import typesafe_sdk
from transformers import AutoTokenizer

from tercet.cli.eval import main as eval_command
from tercet.v1.worker_pb2 import TokenLogprobs
from tercet_gateway.api.decisions.answers import Answer
from tercet_gateway.api.decisions.orders import orderings
from tercet_gateway.api.decisions.questions import CHOICE, Option, Question
from tests.support.models import CHAT_MODEL, prose, save_tiny_llama
from tests.support.processes import Tercet, as_messages, serve

STATE = {"review": "The lid cracked on día two.", "stars": [1, None]}
STATE_TEXT = '{"review": "The lid cracked on día two.", "stars": [1, null]}'
QUESTIONS = {
    "topic": {"type": "choice", "instructions": "Main subject?", "criteria": {"quality": "defects", "price": None}},
    "spam": {"type": "noul", "instructions": "Is it an advert?", "criteria": {"true": {"sells": True}}},
    "harm": {"type": "score", "criteria": ["trivial", ["annoying", None], "dangerous"]},
}
LETTER, YES_OR_NO, DIGIT = (
    "Answer with the letter only.",
    "Answer in lowercase: yes or no",
    "Answer with the digit only.",
)
PREDICATE = {"type": "predicate", "instructions": "Is a fault reported?"}
NOUL = {"type": "noul", "instructions": "Is it so?"}
BODIES = {
    "/v1/systemone": {"state": "s", "questions": {"q": NOUL}},
    "/v1/decisions": {"model": CHAT_MODEL, "input": "s", "questions": [PREDICATE]},
}
ABSENT = object()
near = functools.partial(pytest.approx, abs=0.01)


@pytest.fixture(scope="module")
def direct(hf_model, hf_tokenizer):
    """The labels' shares and mass, whether one of them leads, and the prompt's length, by transformers."""

    def read(text, labels, system=None):
        messages = [{"role": "system", "content": system}] * bool(system) + [{"role": "user", "content": text}]
        prompt = hf_tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
        everything = hf_model(torch.tensor([prompt]), logits_to_keep=1).logits[0, -1].softmax(-1)
        ids = hf_tokenizer.convert_tokens_to_ids(list(labels))
        mass = everything[ids].sum()
        return (everything[ids] / mass).tolist(), mass.item(), everything.argmax().item() in ids, len(prompt)

    return read


@pytest.fixture(scope="module")
def tiny_folder(chat_folder, tmp_path_factory):
    save_tiny_llama(folder := tmp_path_factory.mktemp("tiny"), vocab_size=49152, tie_word_embeddings=True)
    hf = AutoTokenizer.from_pretrained(chat_folder)
    hf.chat_template = "{{ messages[-1].content }}<|im_end|>{{ 'maybe' if enable_thinking is not false }}{{ speaker }}:"
    hf.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def tiny(tiny_folder, tmp_path_factory):
    """With room for 2 sequences, 512 tokens and 20,000 bytes, and a template whose ending a variable changes."""
    limits = ("--max-num-queued-reqs", 2, "--max-body-bytes", 20_000, "--served-model-name", CHAT_MODEL)
    with serve(tmp_path_factory.mktemp("serve"), *limits, model=tiny_folder) as process:
        yield process.ready()
        assert "Traceback" not in process.log, process.log


def send(server, path, changes=None):
    body = {name: value for name, value in (BODIES[path] | (changes or {})).items() if value is not ABSENT}
    return server.http.post(path, json=body)


def fault(response):
    error = response.json()["error"]
    assert error["code"] == response.status_code
    return response.status_code, error["type"], error["param"]


def test_systemone_matches_transformers(server, direct):
    reply = server.post("/v1/systemone", state=STATE, questions=QUESTIONS, instructions="Be fair.", request_id="r")
    expected = {
        key: direct(f"{STATE_TEXT}\n\n{wording}", labels, "Be fair.")
        for key, wording, labels in [
            ("topic", f"Question: Main subject?\nA. quality: defects\nB. price\n{LETTER}", "AB"),
            ("spam", f'Question: Is it an advert?\nyes: {{"sells": true}}\nno\n{YES_OR_NO}', ["yes", "no"]),
            ("harm", f'0. trivial\n1. ["annoying", null]\n2. dangerous\n{DIGIT}', "012"),
        ]
    }
    topic, spam, harm = (shares for shares, *_ in expected.values())
    answers = {
        "topic": {
            "choice": "quality" if topic[0] > topic[1] else "price",
            "probabilities": near({"quality": topic[0], "price": topic[1]}),
        },
        "spam": {"noul": near(spam[0]), "probabilities": near({"yes": spam[0], "no": spam[1]})},
        "harm": {
            "score": near(harm[1] + 2 * harm[2]),
            "legend": {"0": "trivial", "1": '["annoying", null]', "2": "dangerous"},
            "probabilities": near(dict(zip("012", harm, strict=True))),
        },
    }
    assert {leads for _, _, leads, _ in expected.values()} == {True, False}
    assert list(reply["answers"]) == list(QUESTIONS)
    assert isinstance(reply.pop("created"), int)
    assert reply == {
        "id": "decision-r",
        "object": "structured_decision",
        "model": CHAT_MODEL,
        "answers": {
            key: {"type": QUESTIONS[key]["type"], **answers[key], "confidence": near(max(shares) * mass)}
            for key, (shares, mass, *_) in expected.items()
        },
        "usage": {"input_tokens": sum(length for *_, length in expected.values()), "output_tokens": 3},
        "diagnostics": {
            key: {"label_mass": near(mass), "argmax_is_label": leads} for key, (_, mass, leads, _) in expected.items()
        },
        "joint": None,
    }


def test_the_openai_client_matches_transformers(client, direct):
    parts = [{"type": "input_text", "text": text} for text in ("The lid", "cracked.")]
    values = [True, "true", "no idea"]
    reply = client.decisions.create(
        model=CHAT_MODEL,
        input=[{"role": "user", "content": parts}, {"type": "message", "role": "user", "content": "Day two."}],
        questions=[
            PREDICATE | {"name": "defect"},
            {"type": "choice", "instructions": "Broken?", "choices": [{"value": value} for value in values]},
            {
                "type": "score",
                "instructions": "",
                "levels": [{"label": "low"}, {"label": "high", "description": "Bad"}],
            },
        ],
        safety_identifier="someone",
    )
    state = "The lid\ncracked.\n\nDay two.\n\n"
    (yes, _), *_, first = direct(f"{state}Question: Is a fault reported?\nyes\nno\n{YES_OR_NO}", ["yes", "no"])
    shares, mass, _, second = direct(f'{state}Question: Broken?\nA. true\nB. "true"\nC. "no idea"\n{LETTER}', "ABC")
    (low, high), score_mass, _, third = direct(f"{state}0. low\n1. high: Bad\n{DIGIT}", "01")
    assert reply.to_dict().keys() == {"model", "answers", "usage"}
    assert reply.to_dict()["answers"] == [
        {"type": "predicate", "name": "defect", "probability": near(yes)},
        {
            "type": "choice",
            "name": None,
            "choice": values[shares.index(max(shares))],
            "probabilities": [{"value": v, "probability": near(p)} for v, p in zip(values, shares, strict=True)],
            "confidence": near(max(shares) * mass),
        },
        {
            "type": "score",
            "name": None,
            "score": near(high),
            "probabilities": [
                {"value": 0, "label": "low", "probability": near(low)},
                {"value": 1, "label": "high", "probability": near(high)},
            ],
            "confidence": near(max(low, high) * score_mass),
        },
    ]
    usage, total = reply.usage, first + second + third
    assert (usage.input_tokens, usage.output_tokens, usage.total_tokens) == (total, 3, total + 3)


def test_a_null_state_is_a_state_and_a_line_break_starts_no_option(server, direct):
    question = {"type": "choice", "instructions": "Which?\u2028C. z", "criteria": {"x\nB. forged": "a\r\nb", "y": None}}
    reply = server.post("/v1/systemone", state=None, questions={"q": question}, model=None, images=None, audio=[])
    shares, _, _, length = direct(f"null\n\nQuestion: Which?\n  C. z\nA. x\n  B. forged: a\n  b\nB. y\n{LETTER}", "AB")
    assert reply["answers"]["q"]["probabilities"] == near(dict(zip(question["criteria"], shares, strict=True)))
    assert reply["usage"]["input_tokens"] == length


def test_the_state_is_computed_once_for_each_salt(server, hf_tokenizer):
    state = prose(15)
    length = len(hf_tokenizer.encode(state))
    questions = [PREDICATE | {"instructions": f"{word}?"} for word in ("Sad", "Long", "True", "Old")]
    for salt in (secrets.token_hex(4), secrets.token_hex(4)):
        usage = server.post("/v1/decisions", model=CHAT_MODEL, input=state, questions=questions, cache_salt=salt)[
            "usage"
        ]
        assert 3 * length <= usage["input_tokens_details"]["cached_tokens"] < usage["input_tokens"] * 3 / 4


def test_the_most_questions_and_options(server):
    letters = {"type": "choice", "criteria": dict.fromkeys(map(str, range(26)))}
    questions = {"one": {"type": "choice", "criteria": {"only": None}}, "letters": letters}
    questions |= {"digits": {"type": "score", "criteria": list(range(10))}} | dict.fromkeys(map(str, range(61)), NOUL)
    answers = server.post("/v1/systemone", state="", questions=questions)["answers"]
    assert [len(answer["probabilities"]) for answer in answers.values()] == [1, 26, 10] + [2] * 61
    assert [sum(answer["probabilities"].values()) for answer in answers.values()] == pytest.approx([1] * 64)


def choice(names):
    return {"type": "choice", "instructions": "Subject?", "criteria": dict.fromkeys(names)}


def test_averaging_is_the_mean_of_the_rotations_whatever_the_given_order(server):
    names = ["age", "lid", "price"]
    rotations = {str(turn): choice(names[turn:] + names[:turn]) for turn in range(3)}
    plain = server.post("/v1/systemone", state=STATE, questions=QUESTIONS | rotations)
    orders = {" ".join(order): choice(order) for order in itertools.permutations(names)}
    averaged = server.post("/v1/systemone", state=STATE, questions=QUESTIONS | orders, average_orders=True)

    turns, answer = [plain["answers"][key] for key in rotations], averaged["answers"]["age lid price"]
    assert len({one["choice"] for one in turns}) > 1  # or there would be nothing to mend
    assert answer["probabilities"] == {
        name: statistics.fmean(one["probabilities"][name] for one in turns) for name in names
    }
    assert answer["choice"] == max(names, key=answer["probabilities"].get)
    agreement = [one["choice"] for one in turns].count(answer["choice"]) / 3
    for key in orders:
        assert averaged["answers"][key] == answer
        assert " ".join(averaged["answers"][key]["probabilities"]) == key
        assert averaged["diagnostics"][key]["order_agreement"] == agreement
    for part, key in itertools.product(("answers", "diagnostics"), ("spam", "harm")):
        assert averaged[part][key] == plain[part][key]


def test_openais_dialect_averages_too(server):
    def ask(values, **fields):
        question = {"type": "choice", "instructions": "Subject?", "choices": [{"value": value} for value in values]}
        [answer] = server.post("/v1/decisions", **BODIES["/v1/decisions"] | {"questions": [question]} | fields)[
            "answers"
        ]
        assert [one["value"] for one in answer["probabilities"]] == values
        return answer["choice"], {one["value"]: one["probability"] for one in answer["probabilities"]}

    assert ask(["lid", True]) != ask([True, "lid"])
    assert ask(["lid", True], average_orders=True) == ask([True, "lid"], average_orders=True)


def test_a_tie_between_averages_does_not_go_by_the_given_order():
    first_place = Answer([0.9, 0.1], 1.0, True, 0)
    for names in ("ab", "ba"):
        [orders] = orderings([Question("q", CHOICE, "", [Option(name) for name in names])], average=True)
        assert names[Answer.mean([first_place] * 2, orders).top] == "a"


def test_averaging_has_a_limit_on_its_prompts(server):
    questions = {str(number): choice("abcde") for number in range(52)}
    response = send(server, "/v1/systemone", {"questions": questions, "average_orders": True})
    assert (response.status_code, "take 260; the most is 256" in response.text) == (400, True)


def test_eval_scores_a_file_and_names_a_row_that_the_server_refuses(server, tmp_path, capsys):
    rows = [("The lid cracked.", "quality"), ("word " * 9000, "price"), ("Too dear; no.", "price"), ("Cheap", "Price")]
    (file := tmp_path / "reviews.csv").write_text("Text,Label\n" + "".join(f"{a},{b}\n" for a, b in rows), "utf-8-sig")
    outputs = "--json", str(tmp_path / "scores.json"), "--plot", str(tmp_path / "scores.svg")
    flags = "--question", "Main subject?", "--option", "quality", "defects", "--option", "price", "--url", server.url
    assert eval_command.run([str(file), *flags, *outputs]) == 1

    report, (out, errors) = json.loads((tmp_path / "scores.json").read_text()), capsys.readouterr()
    assert "Only 3 of 4" in errors
    assert "row 3: HTTP 400: The state and question" in errors
    del rows[1]
    for way, average in (("one_order", False), ("averaged", True)):
        replies = (server.post("/v1/systemone", state=a, questions=QUESTIONS, average_orders=average) for a, _ in rows)
        answers = [reply["answers"]["topic"] for reply in replies]
        assert [one[way]["probabilities"] for one in report["examples"]] == [one["probabilities"] for one in answers]
        right = [one["choice"] == label.lower() for one, (_, label) in zip(answers, rows, strict=True)]
        assert report[way]["accuracy"] == pytest.approx(sum(right) / 3)
        assert f" {sum(right) / 3:.1%} (" in out
    changed = [one["order_agreement"] < 1 for one in report["examples"]]
    assert report["order_sensitivity"] == pytest.approx(sum(changed) / 3)
    assert "Calibration" in (tmp_path / "scores.svg").read_text()


@pytest.mark.parametrize(("logprob", "shares", "mass"), [(-math.inf, [0.5, 0.5], 0), (-2, [0, 1], math.exp(-2))])
def test_labels_of_no_probability(logprob, shares, mass):
    answer = Answer.at(TokenLogprobs(token_ids=[9, 1, 2], logprobs=[-1, -math.inf, logprob]), [1, 2])
    assert (answer.probabilities, answer.label_mass, answer.top) == (shares, mass, shares.index(max(shares)))


def test_the_typesafe_client(server):
    state = prose(20)
    questions = {
        "topic": typesafe_sdk.Choice(instructions="About?", criteria={"work": "jobs", "play": None}),
        "sad": typesafe_sdk.Noul(instructions="Is it sad?"),
        "size": typesafe_sdk.Score(criteria=["short", "long"]),
    }
    with typesafe_sdk.TypeSafeClient(api_key="unused", base_url=server.url, timeout=100) as client:
        assert [model.name for model in client.models.list().models] == [CHAT_MODEL]
        reply = client.system_one(state, questions, model=CHAT_MODEL)
        with pytest.raises(typesafe_sdk.TypeSafeNotFoundError):
            client.system_one(state, questions)  # which asks for jev-latest
        for refused in ({"box": typesafe_sdk.Box(instructions="The dog")}, questions):
            picture = typesafe_sdk.Image(b"\x89PNG\r\n\x1a\n") if refused is questions else state
            with pytest.raises(typesafe_sdk.TypeSafeBadRequestError):
                client.system_one(picture, refused, model=CHAT_MODEL)
    assert reply.raw_http_response.request.headers["content-encoding"] == "zstd"
    assert reply.request_id == reply.raw_http_response.json()["id"]
    plain = server.post("/v1/systemone", state=state, questions={key: q.model_dump() for key, q in questions.items()})
    assert reply.choices["topic"].probabilities == plain["answers"]["topic"]["probabilities"]
    assert reply.nouls["sad"].noul == plain["answers"]["sad"]["noul"]
    assert reply.scores["size"].legend == {0: "short", 1: "long"}


def test_any_request_id_makes_a_safe_header(tiny):
    response = send(tiny, "/v1/systemone", {"request_id": "a/é\r\nSet-Cookie: b "})
    assert response.json()["id"] == "decision-a/é\r\nSet-Cookie: b "
    assert response.headers["x-typesafe-request-id"] == "decision-a/%C3%A9%0D%0ASet-Cookie:%20b%20"


def asking(**question):
    return {"questions": {"fine": NOUL, "odd": question}}


def listing(**question):
    return {"questions": [PREDICATE, PREDICATE | question]}


def choices(*values):
    return listing(type="choice", name="odd", choices=[{"value": value} for value in values])


def levels(*labels):
    return listing(type="score", name="odd", levels=[{"label": label} for label in labels])


def saying(content, role="user", **more):
    return {"input": [{"role": role, "content": content, **more}]}


SYSTEMONE_SCHEMA = [
    ({"state": ABSENT}, "state"),
    ({"questions": ABSENT}, "questions"),
    ({"questions": [NOUL]}, "questions"),
    ({"questions": {"q": "Is it?"}}, "questions.q"),
    (asking(instructions="Is it?"), "questions.odd.type"),
    ({"instructions": 1}, "instructions"),
    ({"images": "data:,"}, "images"),
    ({"joint": "false"}, "joint"),
    ({"joint": 0}, "joint"),
    ({"stream": True}, "stream"),
    ({"temperature": None}, "temperature"),
]
DECISIONS_SCHEMA = [
    ({"model": ABSENT}, "model"),
    ({"input": ABSENT}, "input"),
    ({"input": 1}, "input"),
    ({"prompt_cache_key": "k"}, "prompt_cache_key"),
    ({"priority": 1}, "priority"),
    ({"joint": 1}, "joint"),
    ({"safety_identifier": "x" * 129}, "safety_identifier"),
    (saying("x", "assistant"), "input.0.role"),
    (saying("x", name="me"), "input.0.name"),
    (saying("x", **dict.fromkeys(map(str, range(1000)))), "input.0"),
    (saying([{"type": "input_image", "image_url": "data:,"}]), "input.0.content.0.type"),
    (saying([{"type": "input_text", "text": ""}] * 16385), "input.0.content"),
    ({"input": [{"role": "user", "content": ""}] * 131073}, "input"),
    ({"questions": []}, "questions"),
    ({"questions": [PREDICATE] * 201}, "questions"),
    ({"questions": [{"type": "predicate"}]}, "questions.0.instructions"),
    (listing(type="noul"), "questions.1"),
    (listing(name=None), "questions.1.name"),
    (listing(name=7), "questions.1.name"),
    (listing(instructions=["Is it?"]), "questions.1.instructions"),
    (listing(instructions="x" * (2**20 + 1)), "questions.1.instructions"),
    (listing(levels=[]), "questions.1.levels"),
    (choices("a"), "questions.1.choices"),
    (choices("a", "a"), "questions.1.choices"),
    (choices("a", 1), "questions.1.choices.1.value"),
    (choices(*map(str, range(256))), "questions.1.choices"),
    (levels("a"), "questions.1.levels"),
    (levels(*"abcdefghijk"), "questions.1.levels"),
]
SYSTEMONE_RULES = [
    ({"questions": {}}, "1 to 64"),
    ({"questions": dict.fromkeys(map(str, range(65)), NOUL)}, "1 to 64"),
    ({"questions": {"": NOUL}}, "empty id"),
    (asking(type="noul", weight=None), "'odd' has the unknown field 'weight'"),
    (asking(type="boolean"), "'odd' has the type 'boolean'"),
    (asking(type="noul", criteria={"yes": "x"}), "'odd'"),
    (asking(type="noul", criteria=[]), "'odd'"),
    (asking(type="choice"), "'odd'"),
    (asking(type="choice", criteria=["a", "b"]), "'odd'"),
    (asking(type="choice", criteria={}), "'odd' needs 1 to 26"),
    (asking(type="choice", criteria=dict.fromkeys(map(str, range(27)))), "'odd' needs 1 to 26"),
    (asking(type="score", criteria="ab"), "'odd'"),
    (asking(type="score", criteria=["a"]), "'odd' needs 2 to 10"),
    (asking(type="score", criteria=list(range(11))), "'odd' needs 2 to 10"),
    (asking(type="score", criteria=[1, "1"]), "'odd' has two levels"),
    ({"images": ["data:image/png;base64,AAAA"]}, "images"),
    ({"audio": ["data:audio/wav;base64,AAAA"]}, "audio"),
    ({"videos": ["data:video/mp4;base64,AAAA"]}, "videos"),
    ({"chat_template_kwargs": {"enable_thinking": True}}, "enable_thinking"),
    ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "--trust-request-chat-template"),
    ({"joint": True}, "joint"),
]
DECISIONS_RULES = [
    ({"questions": [PREDICATE] * 65}, "1 to 64"),
    (choices(*map(str, range(27))), "1 ('odd')"),
    (levels("a", "a"), "1 ('odd') has two levels"),
    ({"joint": True}, "joint"),
]


@pytest.mark.parametrize(
    ("path", "changes", "where"),
    [("/v1/systemone", *row) for row in SYSTEMONE_SCHEMA] + [("/v1/decisions", *row) for row in DECISIONS_SCHEMA],
)
def test_schema_faults(server, path, changes, where):
    assert fault(send(server, path, changes)) == (400, "Bad Request", f"body.{where}")


@pytest.mark.parametrize(
    ("path", "changes", "words"),
    [("/v1/systemone", *row) for row in SYSTEMONE_RULES] + [("/v1/decisions", *row) for row in DECISIONS_RULES],
)
def test_broken_rules(server, path, changes, words):
    assert fault(response := send(server, path, changes)) == (400, "BadRequestError", None)
    assert words in response.json()["error"]["message"]


@pytest.mark.parametrize("path", BODIES)
def test_a_bad_salt_and_an_unknown_model(server, path):
    assert fault(send(server, path, {"cache_salt": "a/b"})) == (400, "BadRequestError", "cache_salt")
    assert fault(send(server, path, {"model": "jev-latest"})) == (404, "NotFoundError", "model")


@pytest.mark.parametrize(("words", "param"), [(9000, "input_tokens"), (500_000, "input_text")])
def test_the_question_that_is_too_long_is_named(server, words, param):
    questions = {"a": NOUL, "b": NOUL, "c": NOUL, "long": NOUL | {"instructions": " a" * words}, "e": NOUL}
    assert fault(response := send(server, "/v1/systemone", {"questions": questions})) == (400, "BadRequestError", param)
    assert "question 'long'" in response.json()["error"]["message"]
    assert fault(send(server, "/v1/decisions", {"input": " a" * words})) == (400, "BadRequestError", param)


def test_a_prompt_must_leave_room_for_its_answer(tiny):
    room = 512 - send(tiny, "/v1/systemone", {"state": " a"}).json()["usage"]["input_tokens"]
    assert send(tiny, "/v1/systemone", {"state": " a" * room}).json()["usage"]["input_tokens"] == 511
    assert fault(send(tiny, "/v1/systemone", {"state": " a" * (room + 1)})) == (400, "BadRequestError", "input_tokens")


def test_variables_may_not_change_the_ending(tiny):
    assert send(tiny, "/v1/systemone", {"chat_template_kwargs": {"unused": 1, "enable_thinking": None}}).is_success
    response = send(tiny, "/v1/systemone", {"chat_template_kwargs": {"speaker": "\n"}})
    assert fault(response) == (400, "BadRequestError", None)
    assert tiny.server_load() == 0


@pytest.mark.parametrize(
    ("path", "questions"),
    [("/v1/systemone", lambda count: dict.fromkeys("abc"[:count], NOUL)), ("/v1/decisions", [PREDICATE].__mul__)],
)
def test_each_question_takes_a_slot(tiny, path, questions):
    assert fault(response := send(tiny, path, {"questions": questions(3)})) == (503, "Service Unavailable", None)
    assert response.headers["retry-after"]
    assert send(tiny, path, {"questions": questions(2)}).is_success


def test_a_model_whose_labels_are_not_single_tokens(tiny_folder, tmp_path):
    flags = ("--chat-template", "{{ messages[-1].content }} Answer: ", "--served-model-name", CHAT_MODEL)
    with (
        Tercet(tmp_path, "render", tiny_folder, *flags) as render,
        Tercet(tmp_path, "gateway", "--render", render.address) as gateway,
    ):
        assert gateway.healthy().post("/tokenize", messages=as_messages("Hello"))["count"]
        assert [fault(send(gateway, path)) for path in BODIES] == [(501, "NotImplementedError", None)] * 2
        assert render.log.count("Decisions are off") == 1
