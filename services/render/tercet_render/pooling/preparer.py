"""What the `Prepare` call does, without its transport."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby, takewhile

import orjson

from tercet.model.config import ModelConfig
from tercet.model.prompts import prefix_errors
from tercet.runtime.errors import InvalidRequest, StartupError, Unavailable
from tercet.runtime.settings import RenderSettings
from tercet.v1 import pooling_pb2 as pb
from tercet.v1 import render_pb2
from tercet.v1.worker_pb2 import PoolInput
from tercet_render.formats.base import Chat
from tercet_render.pooling import prompts
from tercet_render.pooling.fitting import Fitter, check_repeated, longest, within_total
from tercet_render.pooling.joining import Joiner
from tercet_render.pooling.saved_template import SavedTemplate, limits
from tercet_render.pooling.texts import Read, Texts
from tercet_render.renderer import Renderer

_PAIR_ROLES = ("query", "document")


class Preparer:
    """Safe to share among threads."""

    def __init__(self, renderer: Renderer, model: ModelConfig, settings: RenderSettings) -> None:
        assert model.pooling is not None
        spec, self._has_template = model.pooling, bool(settings.chat_template)
        if self._has_template and spec.task == "classify":  # the operator's template makes the whole prompt
            spec = replace(spec, prompts={}, default_prompt="", messages=None)
        self._spec, self._renderer, self._fingerprint = spec, renderer, model.tokenizer_fingerprint
        self._fitter = Fitter(renderer.tokenizer, model.vocab_size, spec.trailing_padding)
        self.texts = Texts(renderer.tokenizer, renderer.token_table, trusting=settings.trust_control_tokens)
        self._saved: SavedTemplate | None = None
        if spec.messages:
            roles = _PAIR_ROLES if spec.task == "classify" else ("user",)
            self._saved = SavedTemplate(renderer.format, spec.messages, roles, replaced=self._has_template)
            if any(self.texts.num_control(renderer.tokenizer.encode(text)) for text in spec.prompts.values()):
                raise StartupError(
                    "The model's prompts hold control tokens, which would stay text in a message; "
                    "set --trust-control-tokens."
                )

    def prepare(self, request: pb.PrepareRequest, is_wanted: Callable[[], bool] = lambda: True) -> pb.PrepareResponse:
        """It stops short once the answer is not wanted."""
        self._check_tokenizer(request.fitting)
        prompt_name = request.prompt_name if request.HasField("prompt_name") else None
        if not request.HasField("scoring"):
            inputs = self._sources(request.sources, prompt_name, request.fitting, raw=True)
        elif request.scoring.pairs:
            inputs = self._pairs(request.scoring, prompts.choose(self._spec, prompt_name, ""), request.fitting)
        else:
            inputs = self._passages(request.scoring, prompt_name, request.fitting)
        return pb.PrepareResponse(inputs=within_total(takewhile(lambda _: is_wanted(), inputs)))

    def for_plugin(self, given: pb.Sources, fitting: pb.Fitting) -> list[PoolInput]:
        self._check_tokenizer(fitting)
        return within_total(self._sources(given, None, fitting, raw=False))

    def _check_tokenizer(self, fitting: pb.Fitting) -> None:
        if fitting.tokenizer_fingerprint != self._fingerprint:
            raise Unavailable("The render service has changed its tokenizer.")

    def _sources(
        self, given: pb.Sources, prompt_name: str | None, fitting: pb.Fitting, *, raw: bool
    ) -> Iterator[PoolInput]:
        check_repeated(given.chat.ByteSize() * len(given.sources), "Once for each input, chat_template_kwargs")
        prompt, task = prompts.choose(self._spec, prompt_name, given.input_type), prompts.task(given.input_type)
        asked, is_chosen = _asked(given.chat), prompt_name or given.input_type
        for kind, run in groupby(enumerate(given.sources), lambda numbered: numbered[1].WhichOneof("source")):
            named = {f"{'messages' if kind == 'messages_json' else 'input'} {index}": source for index, source in run}
            if kind == "text":
                saved = self._saved if fitting.add_special_tokens else None
                before = "" if saved else prompt
                texts = (source.text for source in named.values())
                reads = self.texts.read(texts, longest(fitting), start=fitting.keep_start, raw=raw, prompt=before)
                yield from self._texts(named, reads, saved, prompt, task, asked, fitting)
            elif (
                kind == "messages_json" and self._saved and asked.template is None and not asked.continue_final_message
            ):
                options = self._saved.options(prompt, task, asked, fitting)
                for name, source in named.items():
                    with prefix_errors(name):
                        read = self._saved.encode(orjson.loads(source.messages_json), options)
                    yield self._fitter.fit([read], fitting, name, special=fitting.add_special_tokens)
            elif prompt and is_chosen:
                field = "prompt_name" if prompt_name else "input_type"
                raise InvalidRequest(f"{field} chooses a prompt for texts, and the inputs are not texts.", param=field)
            elif kind == "tokens":
                _refuse_template_fields(asked)
                for name, source in named.items():
                    yield self._fitter.fit_ids(source.tokens.token_ids[:], fitting, name, check=given.check_ids)
            else:
                for name, source in named.items():
                    with prefix_errors(name):
                        read = self._render(given.chat, longest(fitting), fitting.keep_start, source.messages_json)
                    yield self._fitter.fit([read], fitting, name, special=fitting.add_special_tokens)

    def _texts(
        self,
        names: Iterable[str],
        reads: Iterator[Read],
        saved: SavedTemplate | None,
        prompt: str,
        task: str,
        asked: Chat,
        fitting: pb.Fitting,
    ) -> Iterator[PoolInput]:
        """The reads begin with the prompt already, unless a template is to take both."""
        _refuse_template_fields(replace(asked, variables={}, add_generation_prompt=False) if saved else asked)
        options = saved.options(prompt, task, asked, fitting) if saved else None
        num_unpooled = 0 if saved or self._spec.pools_prompt else self._prompt_len(prompt, fitting)
        for name in names:
            with prefix_errors(name):
                read = next(reads)
                if saved and options:
                    read = saved.encode([saved.message("user", read.text)], options, whole=read.whole)
            fitted = self._fitter.fit([read], fitting, name, special=fitting.add_special_tokens and not saved)
            if num_unpooled >= len(fitted.token_ids):
                raise InvalidRequest(f"{name} has no token after the model's prompt, which is not pooled.")
            fitted.num_unpooled = num_unpooled
            yield fitted

    def _prompt_len(self, prompt: str, fitting: pb.Fitting) -> int:
        """As sentence-transformers counts it: alone, in its frame, less one special token at the end."""
        if not prompt:
            return 0
        token_ids = self._renderer.tokenizer.encode(prompt, add_special_tokens=fitting.add_special_tokens)
        return len(token_ids) - (token_ids[-1] in self._renderer.token_table.special_token_ids)

    def _passages(self, scoring: pb.Scoring, prompt_name: str | None, fitting: pb.Fitting) -> Iterator[PoolInput]:
        asked = _asked(render_pb2.ChatOptions(variables_json=scoring.variables_json))
        check_repeated(len(scoring.variables_json) * len(scoring.passages), "Once for each text, the variables")
        for input_type, run in groupby(scoring.passages, lambda passage: passage.input_type):
            passages, prompt = list(run), prompts.choose(self._spec, prompt_name, input_type)
            reads = self._read(passages, "" if self._saved else prompt, fitting)
            names = (passage.name for passage in passages)
            yield from self._texts(names, reads, self._saved, prompt, input_type, asked, fitting)

    def _pairs(self, scoring: pb.Scoring, prompt: str, fitting: pb.Fitting) -> Iterator[PoolInput]:
        chat = render_pb2.ChatOptions(variables_json=scoring.variables_json)
        reads: list[Read] = []
        for input_type, run in groupby(scoring.passages, lambda passage: passage.input_type):
            passages = list(run)
            pending = self._read(passages, prompt if input_type == "query" and not self._saved else "", fitting)
            for passage in passages:
                with prefix_errors(passage.name):
                    reads.append(next(pending))
        pairs = {f"Pair {index}": (reads[pair.query], reads[pair.document]) for index, pair in enumerate(scoring.pairs)}

        if not (self._saved or self._has_template):
            _refuse_template_fields(_asked(chat))
        if self._saved or self._has_template or self._spec.joins_pairs:
            size = sum(len(read.text) for pair in pairs.values() for read in pair) + len(pairs) * chat.ByteSize()
            check_repeated(size, "The pairs")
        if saved := self._saved:
            options = saved.options(prompt, "", _asked(chat), fitting)
            for name, pair in pairs.items():
                messages = [saved.message(role, read.text) for role, read in zip(_PAIR_ROLES, pair, strict=True)]
                with prefix_errors(name):
                    read = saved.encode(messages, options, whole=all(read.whole for read in pair))
                yield self._fitter.fit([read], fitting, name, special=False)
        elif self._has_template or self._spec.joins_pairs:
            render = functools.partial(self._render, chat, longest(fitting), True) if self._has_template else None
            joiner = Joiner(self.texts, self._fitter, fitting, render)
            yield from (joiner.fit(pair, name) for name, pair in pairs.items())
        else:
            special = fitting.add_special_tokens
            yield from (self._fitter.fit(pair, fitting, name, special=special) for name, pair in pairs.items())

    def _read(self, passages: Sequence[pb.Passage], prompt: str, fitting: pb.Fitting) -> Iterator[Read]:
        needed, start = longest(fitting), fitting.keep_start
        for max_tokens, run in groupby(passages, lambda passage: passage.max_tokens):
            texts = (passage.text for passage in run)
            if not max_tokens:
                yield from self.texts.read(texts, needed, start=start, raw=False, prompt=prompt)
                continue
            for read in self.texts.read(texts, min(max_tokens, needed) if start else max_tokens, start=True, raw=False):
                cut = self.texts.cut(read, max_tokens, start=True)
                yield from (
                    self.texts.read([cut.text], needed, start=start, raw=False, prompt=prompt) if prompt else [cut]
                )

    def _render(self, chat: render_pb2.ChatOptions, needed: int, start: bool, messages_json: bytes) -> Read:
        request = render_pb2.EncodeRequest(
            tokenizer_fingerprint=self._fingerprint,
            inputs=[render_pb2.Input(messages_json=messages_json)],
            chat=chat,
            limits=limits(needed, start=start),
            reasoning=render_pb2.REASONING_ENDED,
        )
        [prompt] = self._renderer.encode(request).prompts
        return Read("", prompt.token_ids[:], whole=not prompt.truncated)


def _asked(options: render_pb2.ChatOptions) -> Chat:
    return Chat(
        [],
        variables=orjson.loads(options.variables_json or b"{}"),
        template=options.template if options.HasField("template") else None,
        add_generation_prompt=options.add_generation_prompt,
        continue_final_message=options.continue_final_message,
    )


def _refuse_template_fields(asked: Chat) -> None:
    """For inputs that go through no template. A variable that is only a switch has nothing to lose."""
    fields = {
        "instruction": asked.variables.get("instruction"),
        "chat_template_kwargs": any(
            value and isinstance(value, str | list | dict) for value in asked.variables.values()
        ),
        "chat_template": asked.template,
        "add_generation_prompt": asked.add_generation_prompt,
        "continue_final_message": asked.continue_final_message,
    }
    if field := next((name for name, value in fields.items() if value), None):
        message = f"{field} would not reach the model, since no template reads it for these inputs; leave it out."
        raise InvalidRequest(message, param=field)
