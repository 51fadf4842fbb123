"""From a turn's parts, through the real renderer, to what an engine takes."""

import json
from dataclasses import replace

from tercet.model.fetch import fetch_model
from tercet.runtime.settings import RenderSettings
from tercet.v1 import render_pb2 as pb
from tercet.v1 import worker_pb2
from tercet_render.renderer import Renderer
from tercet_worker.executor import ipc
from tercet_worker.server import staging, translate
from tests.support import pictures, recordings
from tests.support.reference_processor import kind_of

_READERS = {"image": pictures.encoded, "audio": recordings.audio_file, "video": lambda path: path.read_bytes()}


def open_renderer(model, **flags):
    settings = RenderSettings(model=str(model), **flags)
    return Renderer(fetch_model(settings, weights=False), settings)


def render(renderer, parts, options=None, limits=None, low_detail=False):
    """A part is as `reference_processor` takes it, or a kind and a file's bytes."""
    content, sources = [], []
    for part in parts:
        if isinstance(part, str):
            content.append({"type": "text", "text": part})
            continue
        kind, file = part if isinstance(part, tuple) else (kind_of(part), _READERS[kind_of(part)](part))
        content.append({"type": kind, "index": len(sources)})
        sources.append(pb.MediaSource(kind=kind, url=recordings.media_url(file), low_detail=low_detail))
    request = pb.EncodeRequest(
        tokenizer_fingerprint=renderer.model.tokenizer_fingerprint,
        inputs=[pb.Input(messages_json=json.dumps([{"role": "user", "content": content}]).encode())],
        chat=pb.ChatOptions(add_generation_prompt=True),
        limits=pb.PromptLimits(**{"context_len": renderer.model.max_model_len} | (limits or {})),
        media=sources,
        media_options_json=json.dumps(options or {}).encode(),
    )
    return renderer.encode(request)


def engine_request(token_ids, items, sampling, request_id=0, **changes):
    ready = ipc.EngineReady(None, 0, "", "", {}, ("image", "video", "audio"))
    staged, _ = staging.read(worker_pb2.StageRequest(media=items), ready, None)
    request = translate.to_request(worker_pb2.Sequence(prompt_token_ids=token_ids), request_id, staged)
    return replace(request, sampling=sampling, **changes)
