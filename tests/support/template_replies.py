"""Has a chat template write a reply, and reads it back as the gateway does.

The text comes from the template's own rendering. Nothing that derives a format or writes by one has a part in it.
"""

import json
import os
import random
import re
import tempfile
from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import jsonschema
from llguidance import LLMatcher
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from tercet.model import grammar_tokenizer
from tercet.model.vocabulary import Vocabulary
from tercet.replies.parser import ParserParams, ReplyParser
from tercet.replies.reasoning import state_after
from tercet.replies.reply import Call, Reply
from tercet.runtime.settings import RenderSettings
from tercet.v1 import worker_pb2
from tercet.v1.render_pb2 import REASONING_ENDED, REASONING_OPEN, CallConstraint, Constraint, DescribeResponse
from tercet_gateway.output.choice import ChoiceDecoder, DecodeParams, Delta
from tercet_render.formats.jinja import JinjaFormat
from tercet_render.grammars.guides import GuideBuilder
from tercet_render.templates.sandbox import Sandbox, TemplateError
from tercet_render.tokenizers.hf import HfTokenizer
from tests.support.walks import walk

_BOS, _EOS = "<bos>", "<eos>"
_END_TOKENS = (
    *("<|im_end|>", "<|ifm|im_end|>", "<|eot_id|>", "<|eot|>", "<|end_of_text|>", "<|END_OF_TURN_TOKEN|>", "<turn|>"),
    *("<seed:eos>", "<\uff5cend\u2581of\u2581sentence\uff5c>", "<\uff5chy_eos:opensource\uff5c>", "<end_of_sentence>"),
    *("[e~[", "<|end_of_msg|>", "<|role_end|>", "<SPECIAL_12>", "<sep>", "</assistant>", "<|return|>", "<|call|>"),
    *("<|content_model_end_sampling|>", "<|eom_id|>", "<|calls|>", "<|tool_response>", "<|START_OF_TURN_TOKEN|>", _EOS),
)
"""A model's configuration says which tokens end its replies. A template alone does not, so these stand in for it."""

_MARKER = re.compile(r"""\]<\]minimax\[>\[|\[e~\[|\]~b\]|<\|"\|>|<[^<>\s"'=!]+>|\[/?[A-Z][A-Z_]+\]|\uff5cDSML\uff5c""")
_QUESTION, _RESULT = "What now?", "It is done."
_SANDBOX = Sandbox()

_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
AWKWARD_TEXTS = (
    *(
        "Tromsø 東京 🌧",
        'a "quoted" word',
        "it's",
        "two\nlines",
        "C:\\new\\table",
        "a < b && c > d",
        "125",
        "true",
        "null",
    ),
    *(
        '{"not": "parsed"}',
        "[1, 2]",
        "x, y=z)",
        "}]",
        "",
        "  indented",
        "a\n\n\tb",
        "<b>bold</b>",
        "a: b; c",
        "```\nx\n```",
    ),
)


class Turn(NamedTuple):
    calls: Sequence[tuple[str, dict[str, Any]]] = ()
    content: str = ""
    reasoning: str = ""


class Written(NamedTuple):
    prompt: str
    text: str
    expected: Turn  # as much of the turn as the template wrote
    tools: list[dict[str, Any]]


def random_turn(rng: random.Random) -> Turn:
    def value(depth: int) -> Any:
        match rng.randrange(7 if depth else 5):
            case 0:
                return rng.choice([0, -7, 125000, 2.5, True, False])
            case 5:
                return [value(depth - 1) for _ in range(rng.randint(1, 3))]
            case 6:
                return members(depth - 1, least=1)
        return rng.choice(AWKWARD_TEXTS)

    def members(depth: int, least: int = 0) -> dict[str, Any]:
        keys = rng.sample(["path", "old_text", "name", "arguments", "n2"], rng.randint(least, 3))
        return {key: value(depth) for key in keys}

    names = rng.sample(["edit", "get_weather", "mcp__files__read-all"], rng.randint(1, 3))
    return Turn([(name, members(2)) for name in names], rng.choice(["", "Let me see."]), rng.choice(["", "I wonder."]))


def _schema(value: Any) -> dict[str, Any]:
    schema: dict[str, Any] = {"type": _TYPES.get(type(value), "null"), "description": "Some value."}
    if isinstance(value, dict):
        schema |= {"properties": {key: _schema(item) for key, item in value.items()}, "required": []}
    if isinstance(value, list):
        items = [_schema(item) for item in value]
        schema |= {"items": items[0]} if items and items.count(items[0]) == len(items) else {"prefixItems": items}
    return schema


class TemplateModel:
    """A model that has only a template, and a tokenizer of bytes. Its markers are special tokens or plain text."""

    def __init__(self, source: str, *, tokens: bool, **flags: Any) -> None:
        self._source = source
        ends = [token for token in _END_TOKENS if token in source or token == _EOS]
        self._ends = re.compile("|".join(map(re.escape, ends)))
        with tempfile.TemporaryDirectory() as folder:
            self._tokenizer = _tokenizer(Path(folder), source, [*ends, *(_MARKER.findall(source) if tokens else ())])
            self._grammar_tokenizer = grammar_tokenizer.load(Path(folder), len(self._tokenizer.hf))
        eos_ids = [self._tokenizer.markers[token] for token in ends]
        self.format = JinjaFormat(self._tokenizer, RenderSettings(model="m", **flags), eos_token_ids=eos_ids)
        self._vocabulary = Vocabulary(self._tokenizer.vocabulary(len(self._tokenizer.hf)))
        self._decoding = DecodeParams(self._vocabulary, frozenset(eos_ids))
        self._guides = GuideBuilder(
            self._grammar_tokenizer,
            Vocabulary(self._tokenizer.vocabulary(len(self._tokenizer.hf))),
            DescribeResponse(eos_token_ids=eos_ids, reply_format=self.format.reply_format),
        )
        self._piece_ids: dict[bytes, int] = {}
        self._wants_text = False
        first = self.write(Turn([("edit", {"path": "a"})]))
        self._wants_text = first is None or "{'path'" in first.text

    def write(self, turn: Turn) -> Written | None:
        """None if the template shows none of the turn's calls. If it shows only the first, only that is expected."""
        tools = [{"name": name, "description": "A tool.", "parameters": _schema(values)} for name, values in turn.calls]
        for calls in turn.calls, turn.calls[:1]:
            for followed, empty in product((False, True), ("", None)):
                shown = turn._replace(calls=calls)
                if (rest := self._turn_text(shown, followed, empty)) is None:
                    continue
                prompt, text = self._after_prompt(rest)
                text = self._ends.split(text)[0]
                if all(name in text for name, _ in calls) and not text.lstrip().startswith("None"):
                    content, reasoning = (each if each in text else "" for each in (turn.content, turn.reasoning))
                    if content and rest == self._turn_text(Turn(calls, "", content), followed, empty):
                        content, reasoning = "", content  # Harmony's template writes such text as reasoning
                    return Written(prompt, text, Turn(calls, content, reasoning), tools)
        return None

    def faults(self, written: Written, *, every_split: bool = True) -> Iterator[str]:
        """How the text was misread: whole, byte by byte, and in two pieces that meet at each byte."""
        state = self._state(written)
        params = ParserParams(self._vocabulary, self.format.reply_format, written.tools, state)
        token_ids = self._encode(written)
        streams = {"whole": self._joined(token_ids), "byte by byte": token_ids}
        for cut in range(1, len(token_ids)) if every_split else ():
            streams[f"split at {cut}"] = self._joined(token_ids[:cut]) + self._joined(token_ids[cut:])
        for how, stream in streams.items():
            if not _matches(reply := self._decode(params, stream), written.expected, state == REASONING_OPEN):
                yield f"{how}: {written.text!r} was read as {reply}"

    def allows(self, written: Written) -> bool:
        """Whether the grammar of `auto`, with every tool strict, takes the text."""
        matcher, token_ids = self._matcher(written, self._state(written), required=False), self._encode(written)
        return matcher.try_consume_tokens(token_ids) == len(token_ids) and matcher.is_accepting()

    def walk_faults(self, written: Written, rng: random.Random, num_walks: int) -> Iterator[str]:
        """Random replies under the grammar of `required` that are not read as valid calls."""
        described, schemas = self.format.reply_format, _closed_schemas(written)
        params = ParserParams(self._vocabulary, described, written.tools, exact=True, schemas=schemas)
        closing, token_bytes = (
            described.calls[0].tagged.closing,
            self._vocabulary.token_bytes[: len(self._tokenizer.hf)],
        )
        closings = [self._tokenizer.encode(closing)] if closing and "{key}" not in closing else []
        start = self._matcher(written, REASONING_ENDED, required=True)
        for walked in filter(None, (walk(start.deep_copy(), rng, token_bytes, closings) for _ in range(num_walks))):
            reply = self._decode(params, walked)
            if reply.content.strip() or not reply.calls or not all(_is_valid(call, schemas) for call in reply.calls):
                yield f"{self._vocabulary.decode(walked)!r} was read as {reply}"

    def _state(self, written: Written) -> int:
        return state_after(self._tokenizer.encode(written.prompt), self.format.reply_format, self._vocabulary)

    def _matcher(self, written: Written, state: int, *, required: bool) -> LLMatcher:
        functions = [{"name": k, "json_schema": v, "strict": True} for k, v in _closed_schemas(written).items()]
        guide = self._guides.build(Constraint(), CallConstraint(functions=functions, required=required), None, state)
        return LLMatcher(self._grammar_tokenizer, guide.grammar, log_level=0, limits=grammar_tokenizer.LIMITS)

    def _turn_text(self, turn: Turn, followed: bool, empty: str | None) -> str | None:
        calls = [
            {"id": f"call0000{n}", "type": "function", "function": {"name": name, "arguments": values}}
            for n, (name, given) in enumerate(turn.calls)
            for values in [json.dumps(given, ensure_ascii=False) if self._wants_text else given]
        ]
        message: dict[str, Any] = {"role": "assistant", "content": turn.content or empty}
        message |= {"tool_calls": calls} if calls else {}
        results = [{"role": "tool", "tool_call_id": call["id"], "content": _RESULT} for call in calls if followed]
        fields = dict.fromkeys(("reasoning", "reasoning_content", "thinking"), turn.reasoning)
        for own in (fields,) if turn.reasoning else ({}, fields):
            if (text := self._render([message | own, *results], thinks=bool(turn.reasoning))) is not None:
                return text.partition(_RESULT)[0]
        return None

    def _after_prompt(self, rest: str) -> tuple[str, str]:
        """The generation prompt that leads to the turn, or else as much of one as the turn begins with."""
        prompts = [self._render([], thinks=thinks, generate=True) or "" for thinks in (False, True)]
        if leading := [prompt for prompt in prompts if rest.startswith(prompt)]:
            return (prompt := max(leading, key=len)), rest[len(prompt) :]
        size = max(len(os.path.commonprefix([prompt, rest])) for prompt in prompts)  # noqa: RUF071
        for found in _MARKER.finditer(rest):
            if found.start() <= size < found.end():
                size = found.end() if prompts[0].endswith(found[0]) else found.start()
                break
        size -= rest[:size].endswith("<")
        return rest[:size], rest[size:]

    def _render(self, turns: list[dict[str, Any]], *, thinks: bool, generate: bool = False) -> str | None:
        tool = {"name": "clock", "description": "A tool.", "parameters": _schema({"zone": "UTC"})}
        variables = {
            "messages": [{"role": "user", "content": _QUESTION}, *turns],
            "tools": [{"type": "function", "function": tool}],
            "add_generation_prompt": generate,
            "enable_thinking": thinks,
            "thinking": thinks,
            "bos_token": _BOS,
            "eos_token": _EOS,
            "functions": "[]",
            "datetime": "today",
        }
        try:
            return _SANDBOX.render(self._source, variables).rpartition(_QUESTION)[2]
        except TemplateError:
            return None

    def _encode(self, written: Written) -> list[int]:
        """A model spells the values out, even those that look like a marker."""
        parts = re.split(r"(<b>bold</b>|<parameter>depth</parameter>)", written.text)
        literal = self._tokenizer.encode_literally
        encoded = (literal(part).token_ids if n % 2 else self._tokenizer.encode(part) for n, part in enumerate(parts))
        return [token for tokens in encoded for token in tokens]

    def _joined(self, token_ids: list[int]) -> list[int]:
        """Each run of bytes becomes one token, which is added to the vocabulary."""
        joined, run, token_bytes = [], b"", self._vocabulary.token_bytes
        for token in [*token_ids, None]:
            if token is not None and token not in self._vocabulary.added_ids:
                run += token_bytes[token]
                continue
            if run and self._piece_ids.setdefault(run, len(token_bytes)) == len(token_bytes):
                token_bytes.append(run)
            joined += [self._piece_ids[run]] if run else []
            joined += [] if token is None else [token]
            run = b""
        return joined

    def _decode(self, params: ParserParams, token_ids: list[int]) -> Reply:
        decoder, whole = ChoiceDecoder(0, self._decoding, ReplyParser(params)), Delta(0)
        last = worker_pb2.SequenceUpdate(
            token_ids=[self._tokenizer.markers[_EOS]], finish_reason=worker_pb2.FINISH_REASON_STOP
        )
        for update in [*(worker_pb2.SequenceUpdate(token_ids=[token]) for token in token_ids), last]:
            if delta := decoder.decode(update):
                whole.merge(delta)
        return whole.parsed.whole()


def _closed_schemas(written: Written) -> dict[str, str]:
    return {tool["name"]: json.dumps(tool["parameters"] | {"additionalProperties": False}) for tool in written.tools}


def _is_valid(call: Call, schemas: dict[str, str]) -> bool:
    try:
        return jsonschema.Draft202012Validator(json.loads(schemas[call.name])).is_valid(json.loads(call.arguments))
    except ValueError:
        return False


def _matches(reply: Reply, expected: Turn, began_in_reasoning: bool) -> bool:
    try:
        calls = [(name, json.loads(arguments)) for name, arguments in reply.calls]
    except ValueError:
        return False
    texts = reply.reasoning.strip(), reply.content.strip()
    # A past turn has lost its reasoning, and with it the marker that a model would write before its text.
    is_unmarked = began_in_reasoning and not expected.reasoning and texts == (expected.content, "")
    same_calls = json.dumps(calls, sort_keys=True) == json.dumps(expected.calls, sort_keys=True)
    return same_calls and (texts == (expected.reasoning, expected.content) or is_unmarked)


def _tokenizer(folder: Path, template: str, markers: list[str]) -> HfTokenizer:
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({letter: number for number, letter in enumerate(alphabet)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.add_special_tokens(list(dict.fromkeys(markers)))
    saved = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token=_BOS, eos_token=_EOS, chat_template=template)
    saved.save_pretrained(folder)
    return HfTokenizer(folder)
