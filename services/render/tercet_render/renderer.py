"""What the render service does, without its transport."""

import hashlib
import json
import threading
from concurrent.futures import CancelledError
from dataclasses import replace
from itertools import chain
from typing import TYPE_CHECKING, Any

from tercet.model import grammar_tokenizer, prompts
from tercet.model.card import model_card
from tercet.model.config import ModelConfig
from tercet.model.vocabulary import Vocabulary
from tercet.replies.reasoning import state_after
from tercet.runtime.errors import InvalidRequest, Unavailable
from tercet.runtime.settings import RenderSettings
from tercet.v1 import render_pb2 as pb
from tercet.v1.guide_pb2 import Guide
from tercet_render import defaults
from tercet_render.formats import factory
from tercet_render.formats.base import ChatFormat
from tercet_render.grammars.guides import GuideBuilder
from tercet_render.labels import find_labels
from tercet_render.messages import Chat, media_parts
from tercet_render.tokenizers.base import Encoded, Tokenizer

if TYPE_CHECKING:
    from tercet_render.media.batch import MediaBatch
    from tercet_render.media.loader import MediaLoader

_PROMPT_SETTINGS = {
    *("chat_template_content_format", "default_chat_template_kwargs", "trust_control_tokens"),
    *("exclude_tools_when_tool_choice_none", "mm_processor_kwargs"),
}


class Renderer:
    """Safe to share among threads."""

    def __init__(self, model: ModelConfig, settings: RenderSettings, *, save_tokenizer: bool = False) -> None:
        self.model, stated_eos_ids = model, defaults.eos_token_ids(model, settings, None)
        self.tokenizer, self.format = factory.load(model, settings, stated_eos_ids, save_tokenizer=save_tokenizer)
        self.description = pb.DescribeResponse(
            model=model_card(model),
            eos_token_ids=defaults.eos_token_ids(model, settings, self.tokenizer.eos_token_id),
            defaults=defaults.sampling_defaults(model, settings),
            reply_format=self.format.reply_format,
            short_call_ids=self.format.short_call_ids,
            prompt_fingerprint=_prompt_fingerprint(model, settings, self.format),
        )
        self._media_loader = _media_loader(model, self.tokenizer, settings)
        self.description.media_kinds.extend(self._media_loader.kinds if self._media_loader else ())
        self.token_table = self.tokenizer.vocabulary(model.vocab_size)
        self.token_table.tokenizer_fingerprint = model.tokenizer_fingerprint
        self.vocabulary = Vocabulary(self.token_table)
        end_ids = {self.vocabulary.markers.get(marker) for marker in self.format.end_markers}
        self.description.eos_token_ids[:] = sorted({*self.description.eos_token_ids, *filter(None, end_ids)})
        chats = not (model.pooling or model.transcribes)
        if chats and (labels := find_labels(self.tokenizer, self.format, self.vocabulary)):
            self.description.labels.CopyFrom(labels)
        grammars = grammar_tokenizer.load(model.tokenizer_folder, model.vocab_size) if chats else None
        self._guides = GuideBuilder(grammars, self.vocabulary, self.description) if grammars else None

    def check_tokenizer(self, fingerprint: str) -> None:
        if fingerprint != self.model.tokenizer_fingerprint:
            raise Unavailable("The render service has changed its tokenizer.")

    def encode(self, request: pb.EncodeRequest, cancelled: threading.Event | None = None) -> pb.EncodeResponse:
        """Once `cancelled` is set, it raises `CancelledError` before the next prompt, file or frame."""
        self.check_tokenizer(request.tokenizer_fingerprint)
        cancelled = cancelled or threading.Event()
        media = self._load_media(request, cancelled)
        response = pb.EncodeResponse(media=media.items if media else ())
        for index, item in enumerate(request.inputs):
            if cancelled.is_set():
                raise CancelledError
            field = "prompt" if item.WhichOneof("input") in ("text", "tokens") else "messages"
            name = "questions" if item.HasField("ending") else field
            with prompts.prefix_errors_with_index(name, index, len(request.inputs)):
                response.prompts.append(self._prompt(item, field, request, media))
        if request.HasField("constraint") or request.HasField("calls") or request.HasField("thinking_token_budget"):
            for state in {prompt.reasoning for prompt in response.prompts}:
                if guide := self._guide(request, state):
                    response.guides[state].CopyFrom(guide)
        for word in request.bad_words:
            bare = word.lstrip()
            for spelling in (bare, f" {bare}") if bare else (word,):
                if token_ids := self._check_known(self.tokenizer.encode(spelling), "bad_words"):
                    response.bad_words.add(token_ids=token_ids)
        return response

    def _guide(self, request: pb.EncodeRequest, state: pb.Reasoning.ValueType) -> Guide | None:
        budget = request.thinking_token_budget if request.HasField("thinking_token_budget") else None
        if self._guides:
            return self._guides.build(request.constraint, request.calls, budget, state)
        is_strict = any(function.strict for function in request.calls.functions)
        if field := request.constraint.field or (
            "tools" if is_strict else budget is not None and "thinking_token_budget"
        ):
            raise InvalidRequest(f"{field} needs a model with a tokenizer.json or tekken.json that llguidance reads.")
        return None  # a grammar would only have helped the model with the built-in format

    def _load_media(self, request: pb.EncodeRequest, cancelled: threading.Event) -> "MediaBatch | None":
        if self._media_loader is None:
            if request.media:
                raise InvalidRequest(f"This model takes no {request.media[0].kind} input.", param="messages")
            return None
        options = self._media_loader.options(
            json.loads(request.media_options_json or "{}"), [one.kind for one in request.media]
        )
        if not request.media:
            return None
        shown = [[part["index"] for part in media_parts(_messages(item, request))] for item in request.inputs]
        return self._media_loader.load(request.media, options, shown, request.limits, cancelled)

    def _prompt(self, item: pb.Input, field: str, request: pb.EncodeRequest, media: "MediaBatch | None") -> pb.Prompt:
        token_ids, offsets = self._tokenize(item, request, media)
        prompt = prompts.fit(self._check_known(token_ids, field), request.limits, field)
        kept = prompt.token_ids[:]
        continues = request.chat.continue_final_message and bool(_messages(item, request)[-1].get("content"))
        prompt.reasoning = request.reasoning or state_after(
            kept, self.format.reply_format, self.vocabulary, continues=continues
        )
        if offsets and not prompt.truncated:  # a text that is to be truncated may have been clipped first
            prompt.offsets.extend(chain.from_iterable(offsets))
        if request.return_pieces:
            prompt.pieces.extend(self.tokenizer.pieces(prompts.public_token_ids(kept, media.items) if media else kept))
        return prompt

    def _tokenize(self, item: pb.Input, request: pb.EncodeRequest, media: "MediaBatch | None") -> Encoded:
        if item.HasField("tokens"):
            return Encoded(item.tokens.token_ids[:])
        if not item.HasField("text"):
            chat = replace(
                Chat.from_options(request.chat),
                messages=_messages(item, request),
                add_special_tokens=request.add_special_tokens,
                return_offsets=request.return_offsets,
            )
            if not media:
                return self.format.encode(chat, request.limits)
            token_ids = self.format.encode(media.attach(chat), request.limits).token_ids
            return Encoded(media.number_rows(token_ids, chat, request.limits))
        text = self.tokenizer.clip(item.text, request.limits, "prompt")
        return self.tokenizer.tokenize(text, special=request.add_special_tokens, offsets=request.return_offsets)

    def _check_known(self, token_ids: list[int], field: str) -> list[int]:
        """Some tokenizers have added tokens that the model has no embedding for."""
        if token_ids and max(token_ids) >= self.model.vocab_size:
            raise InvalidRequest(f"{field} holds token {max(token_ids)}, which the model does not know.", param=field)
        return token_ids


def _media_loader(model: ModelConfig, tokenizer: Tokenizer, settings: RenderSettings) -> "MediaLoader | None":
    """None if messages may hold no media. Their libraries are imported only otherwise, to start sooner."""
    if model.media is None or model.transcribes:
        return None

    from tercet_render.media.loader import MediaLoader

    return MediaLoader(model, tokenizer, settings)


def _prompt_fingerprint(model: ModelConfig, settings: RenderSettings, chat_format: ChatFormat) -> str:
    parts = [
        type(chat_format).__name__,
        chat_format.template_texts,
        settings.model_dump(include=_PROMPT_SETTINGS),
        model.media and model.media.processors,
        repr(model.pooling),
    ]
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]


def _messages(item: pb.Input, request: pb.EncodeRequest) -> list[dict[str, Any]]:
    messages: list[dict[str, Any]] = json.loads(item.messages_json or request.opening_json)
    if item.HasField("ending"):
        if isinstance(content := messages[-1]["content"], str):
            messages[-1]["content"] += item.ending
        else:
            content[-1]["text"] += item.ending
    return messages
