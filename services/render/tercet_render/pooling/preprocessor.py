"""What the `Prepare` call does, without its transport."""

import threading
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby, takewhile

import orjson

from tercet.model.config import ModelConfig
from tercet.model.pooling.spec import PoolingSpec
from tercet.model.prompts import prefix_errors
from tercet.runtime.errors import InvalidRequest, StartupError, quoted
from tercet.runtime.settings import RenderSettings
from tercet.v1 import pooling_pb2 as pb
from tercet.v1.render_pb2 import REASONING_ENDED, ChatOptions, EncodeRequest, Input
from tercet.v1.worker_pb2 import PoolInput
from tercet_render.formats.base import holds_text
from tercet_render.messages import Chat
from tercet_render.pooling.inputs import InputBuilder, check_repeated, check_total, max_input_len, text_budgets
from tercet_render.pooling.sentence_template import SentenceTemplate, prompt_limits
from tercet_render.pooling.tokenization import TextTokenizer, Tokenized
from tercet_render.renderer import Renderer

_PAIR_ROLES = ("query", "document")
_INPUT_TYPES = {"search_query": "query", "search_document": "document", "passage": "document"}
"""Other APIs' words for the two."""


class PoolingPreprocessor:
    """Safe to share among threads."""

    def __init__(self, renderer: Renderer, model: ModelConfig, settings: RenderSettings) -> None:
        assert model.pooling is not None
        spec, self._custom_template = model.pooling, bool(settings.chat_template)
        if self._custom_template and spec.task == "classify":  # the operator's template makes the whole prompt
            spec = replace(spec, prompts={}, default_prompt="", messages=None)
        self._spec, self._renderer = spec, renderer
        self._builder = InputBuilder(renderer.tokenizer, model.vocab_size, spec.trailing_padding)
        self.texts = TextTokenizer(renderer.tokenizer, renderer.vocabulary, trusted=settings.trust_control_tokens)
        self._template: SentenceTemplate | None = None
        if spec.messages:
            roles = _PAIR_ROLES if spec.task == "classify" else ("user",)
            self._template = SentenceTemplate(renderer.format, spec.messages, roles, replaced=self._custom_template)
            if any(self.texts.num_control(renderer.tokenizer.encode(text)) for text in spec.prompts.values()):
                raise StartupError(
                    "The model's prompts hold control tokens, which would stay text in a message; "
                    "set --trust-control-tokens."
                )

    def prepare(self, request: pb.PrepareRequest, cancelled: threading.Event | None = None) -> pb.PrepareResponse:
        """It stops short once `cancelled` is set."""
        self._renderer.check_tokenizer(request.fitting.tokenizer_fingerprint)
        cancelled = cancelled or threading.Event()
        prompt_name = request.prompt_name if request.HasField("prompt_name") else None
        if not request.HasField("scoring"):
            inputs = self._sources(request.sources, prompt_name, request.fitting, raw=True)
        elif request.scoring.pairs:
            inputs = self._pairs(request.scoring, _choose_prompt(self._spec, prompt_name, ""), request.fitting)
        else:
            inputs = self._passages(request.scoring, prompt_name, request.fitting)
        return pb.PrepareResponse(inputs=check_total(takewhile(lambda _: not cancelled.is_set(), inputs)))

    def for_plugin(self, batch: pb.Sources, fitting: pb.Fitting) -> list[PoolInput]:
        self._renderer.check_tokenizer(fitting.tokenizer_fingerprint)
        return check_total(self._sources(batch, None, fitting, raw=False))

    def _sources(
        self, batch: pb.Sources, prompt_name: str | None, fitting: pb.Fitting, *, raw: bool
    ) -> Iterator[PoolInput]:
        check_repeated(batch.chat.ByteSize() * len(batch.sources), "Once for each input, chat_template_kwargs")
        prompt, task = _choose_prompt(self._spec, prompt_name, batch.input_type), _query_or_document(batch.input_type)
        chat, is_chosen = Chat.from_options(batch.chat), prompt_name or batch.input_type
        needed, has_own_template = max_input_len(fitting), chat.template is not None
        for kind, run in groupby(enumerate(batch.sources), lambda numbered: numbered[1].WhichOneof("source")):
            named = {f"{'messages' if kind == 'messages_json' else 'input'} {index}": source for index, source in run}
            if kind == "text":
                template = self._template if fitting.add_special_tokens else None
                before = "" if template else prompt
                texts = (source.text for source in named.values())
                items = self.texts.read(texts, needed, start=fitting.keep_start, raw=raw, prompt=before)
                yield from self._texts(named, items, template, prompt, task, chat, fitting)
            elif kind == "messages_json" and self._template and not (has_own_template or chat.continue_final_message):
                options = self._template.options(prompt, task, chat, fitting)
                for name, source in named.items():
                    with prefix_errors(name):
                        item = self._template.encode(orjson.loads(source.messages_json), options)
                    yield self._builder.fit([item], fitting, name, special=fitting.add_special_tokens)
            elif prompt and is_chosen:
                field = "prompt_name" if prompt_name else "input_type"
                raise InvalidRequest(f"{field} chooses a prompt for texts, and the inputs are not texts.", param=field)
            elif kind == "tokens":
                _refuse_template_fields(chat)
                for name, source in named.items():
                    yield self._builder.fit_ids(source.tokens.token_ids[:], fitting, name, check=batch.check_ids)
            else:
                for name, source in named.items():
                    with prefix_errors(name):
                        item = self._render(batch.chat, source.messages_json, needed, start=fitting.keep_start)
                    yield self._builder.fit([item], fitting, name, special=fitting.add_special_tokens)

    def _texts(
        self,
        names: Iterable[str],
        items: Iterator[Tokenized],
        template: SentenceTemplate | None,
        prompt: str,
        task: str,
        chat: Chat,
        fitting: pb.Fitting,
    ) -> Iterator[PoolInput]:
        """The texts begin with the prompt already, unless a template is to take both."""
        _refuse_template_fields(replace(chat, variables={}, add_generation_prompt=False) if template else chat)
        options = template.options(prompt, task, chat, fitting) if template else None
        num_unpooled = 0 if template or self._spec.pools_prompt else self._prompt_len(prompt, fitting)
        for name in names:
            with prefix_errors(name):
                item = next(items)
                if template and options:
                    item = template.encode([template.message("user", item.text)], options, whole=item.whole)
            fitted = self._builder.fit([item], fitting, name, special=fitting.add_special_tokens and not template)
            if num_unpooled >= len(fitted.token_ids):
                raise InvalidRequest(f"{name} has no token after the model's prompt, which is not pooled.")
            fitted.num_unpooled = num_unpooled
            yield fitted

    def _prompt_len(self, prompt: str, fitting: pb.Fitting) -> int:
        """As sentence-transformers counts it: alone, with its special tokens, less one special token at the end."""
        if not prompt:
            return 0
        token_ids = self._renderer.tokenizer.encode(prompt, add_special_tokens=fitting.add_special_tokens)
        return len(token_ids) - (token_ids[-1] in self._renderer.vocabulary.special_ids)

    def _passages(self, scoring: pb.Scoring, prompt_name: str | None, fitting: pb.Fitting) -> Iterator[PoolInput]:
        chat = Chat.from_options(ChatOptions(variables_json=scoring.variables_json))
        check_repeated(len(scoring.variables_json) * len(scoring.passages), "Once for each text, the variables")
        for input_type, run in groupby(scoring.passages, lambda passage: passage.input_type):
            passages, prompt = list(run), _choose_prompt(self._spec, prompt_name, input_type)
            items = self._read(passages, "" if self._template else prompt, fitting)
            names = (passage.name for passage in passages)
            yield from self._texts(names, items, self._template, prompt, input_type, chat, fitting)

    def _pairs(self, scoring: pb.Scoring, prompt: str, fitting: pb.Fitting) -> Iterator[PoolInput]:
        chat = ChatOptions(variables_json=scoring.variables_json)
        items: list[Tokenized] = []
        for input_type, run in groupby(scoring.passages, lambda passage: passage.input_type):
            passages = list(run)
            pending = self._read(passages, prompt if input_type == "query" and not self._template else "", fitting)
            for passage in passages:
                with prefix_errors(passage.name):
                    items.append(next(pending))
        pairs = {f"Pair {index}": (items[pair.query], items[pair.document]) for index, pair in enumerate(scoring.pairs)}

        if not (self._template or self._custom_template):
            _refuse_template_fields(Chat.from_options(chat))
        if self._template or self._custom_template or self._spec.joins_pairs:
            size = sum(len(item.text) for pair in pairs.values() for item in pair) + len(pairs) * chat.ByteSize()
            check_repeated(size, "The pairs")
        if template := self._template:
            options = template.options(prompt, "", Chat.from_options(chat), fitting)
            for name, pair in pairs.items():
                messages = [template.message(role, item.text) for role, item in zip(_PAIR_ROLES, pair, strict=True)]
                with prefix_errors(name):
                    item = template.encode(messages, options, whole=all(item.whole for item in pair))
                yield self._builder.fit([item], fitting, name, special=False)
        elif self._custom_template or self._spec.joins_pairs:
            yield from (self._fit_joined(pair, chat, fitting, name) for name, pair in pairs.items())
        else:
            special = fitting.add_special_tokens
            yield from (self._builder.fit(pair, fitting, name, special=special) for name, pair in pairs.items())

    def _fit_joined(self, pair: Sequence[Tokenized], chat: ChatOptions, fitting: pb.Fitting, name: str) -> PoolInput:
        """Truncation shortens the two texts, so that the template's ending, where the score is read, stays."""
        joined, special = self._join(pair, chat, fitting)
        num_special = self._builder.special_tokens(1, special=special).size
        overflow = len(joined.token_ids) + num_special - fitting.keep_tokens
        if fitting.HasField("keep_tokens") and overflow > 0:
            bare, _ = self._join([Tokenized("", [], whole=True)] * 2, chat, fitting)
            fixed, lengths = num_special + len(bare.token_ids), [len(item.token_ids) for item in pair]
            while overflow > 0:  # again if the texts make more tokens in their place than they did alone
                counts = text_budgets(fitting, fixed, lengths)
                cut = [self.texts.cut(*kept, start=fitting.keep_start) for kept in zip(pair, counts, strict=True)]
                joined, _ = self._join(cut, chat, fitting)
                overflow = len(joined.token_ids) + num_special - fitting.keep_tokens
                fixed += min(overflow, max(1, sum(counts) // 2))
        whole = joined.whole and all(item.whole for item in pair)
        return self._builder.fit([joined._replace(whole=whole)], fitting, name, special=special)

    def _join(self, pair: Sequence[Tokenized], chat: ChatOptions, fitting: pb.Fitting) -> tuple[Tokenized, bool]:
        """The pair as one text, by --chat-template or else end to end, and whether that needs special tokens."""
        query, document = (item.text for item in pair)
        if not self._custom_template:
            [item] = self.texts.read([query + document], max_input_len(fitting), start=True, raw=False)
            return item, fitting.add_special_tokens
        messages = [{"role": "query", "content": query}, {"role": "document", "content": document}]
        item, prefix = self._render(chat, orjson.dumps(messages), max_input_len(fitting), start=True), self.texts.prefix
        has_its_own = bool(prefix) and tuple(item.token_ids[: len(prefix)]) == prefix
        return item, fitting.add_special_tokens and not has_its_own

    def _read(self, passages: Sequence[pb.Passage], prompt: str, fitting: pb.Fitting) -> Iterator[Tokenized]:
        needed, start = max_input_len(fitting), fitting.keep_start
        for max_tokens, run in groupby(passages, lambda passage: passage.max_tokens):
            texts = (passage.text for passage in run)
            if not max_tokens:
                yield from self.texts.read(texts, needed, start=start, raw=False, prompt=prompt)
                continue
            for item in self.texts.read(texts, min(max_tokens, needed) if start else max_tokens, start=True, raw=False):
                cut = self.texts.cut(item, max_tokens, start=True)
                yield from (
                    self.texts.read([cut.text], needed, start=start, raw=False, prompt=prompt) if prompt else [cut]
                )

    def _render(self, chat: ChatOptions, messages_json: bytes, needed: int, *, start: bool) -> Tokenized:
        request = EncodeRequest(
            tokenizer_fingerprint=self._renderer.model.tokenizer_fingerprint,
            inputs=[Input(messages_json=messages_json)],
            chat=chat,
            limits=prompt_limits(needed, start=start),
            reasoning=REASONING_ENDED,
        )
        [prompt] = self._renderer.encode(request).prompts
        return Tokenized("", prompt.token_ids[:], whole=not prompt.truncated)


def _refuse_template_fields(chat: Chat) -> None:
    """For inputs that go through no template. A variable that is only a switch has nothing to lose."""
    fields = {
        "instruction": chat.variables.get("instruction"),
        "chat_template_kwargs": any(map(holds_text, chat.variables.values())),
        "chat_template": chat.template,
        "add_generation_prompt": chat.add_generation_prompt,
        "continue_final_message": chat.continue_final_message,
    }
    if field := next((name for name, value in fields.items() if value), None):
        message = f"{field} would not reach the model, since no template reads it for these inputs; leave it out."
        raise InvalidRequest(message, param=field)


def _query_or_document(input_type: str) -> str:
    """`query` or `document`, or else empty."""
    return name if (name := _INPUT_TYPES.get(input_type, input_type)) in ("query", "document") else ""


def _choose_prompt(spec: PoolingSpec, prompt_name: str | None, input_type: str) -> str:
    """Among those saved with the model, as sentence-transformers' `encode`, `encode_query` and so on do."""
    prompts = {"query": "", "document": "", **spec.prompts}
    if prompt_name is not None:
        if prompt_name and prompt_name not in prompts:
            raise _unknown_prompt("prompt_name", prompt_name, prompts)
        return prompts.get(prompt_name, "")
    if input_type in prompts.keys() - {"query", "document"}:
        return prompts[input_type]
    if (role := _query_or_document(input_type)) and (prompts["query"] or prompts["document"]):
        return prompts[role]
    if input_type and not role and any(prompts.values()):
        raise _unknown_prompt("input_type", input_type, prompts)
    return spec.default_prompt


def _unknown_prompt(field: str, name: str, prompts: dict[str, str]) -> InvalidRequest:
    return InvalidRequest(f"{field} is {quoted(name)}; this model's prompts are: {', '.join(prompts)}.", param=field)
