"""`POST /v1/audio/transcriptions` and `POST /v1/audio/translations`"""

from typing import Annotated

from fastapi import APIRouter, Form, Request, Response

from tercet.v1.model_pb2 import TASK_TRANSCRIBE
from tercet_gateway.api.audio.request import TranscriptionRequest
from tercet_gateway.api.audio.transcription import Transcription
from tercet_gateway.api.audio.windows import WindowRunner
from tercet_gateway.api.audio.writer import TranscriptionWriter
from tercet_gateway.web import headers
from tercet_gateway.web.auth import get_pipeline
from tercet_gateway.web.form_route import MULTIPART, FormRoute
from tercet_gateway.web.responses import EventStreamResponse, json_response

router = APIRouter(route_class=FormRoute)
_DRAWN_BYTES = 64 << 10  # of a recording, that its version is chosen by
_Body = Annotated[TranscriptionRequest, Form(media_type=MULTIPART)]


@router.post("/v1/audio/transcriptions")
async def create_transcription(body: _Body, http: Request) -> Response:
    return await _respond(body, "transcribe", http)


@router.post("/v1/audio/translations")
async def create_translation(body: _Body, http: Request) -> Response:
    return await _respond(body, "translate", http)


async def _respond(body: TranscriptionRequest, task: str, http: Request) -> Response:
    pipeline, overrides = get_pipeline(http), headers.overrides(http)
    await pipeline.version.for_content(body.model, TASK_TRANSCRIBE, [body.file[-_DRAWN_BYTES:]])
    model = pipeline.catalog.model(body.model, (TASK_TRANSCRIBE,))
    await pipeline.admission.precheck(model.served_name)
    reply_id, priority = overrides.reply_id(f"{task}-", body.request_id), overrides.priority_or(body.priority)
    writer = TranscriptionWriter(Transcription(WindowRunner(pipeline, model, body, reply_id, priority, task)))
    if body.stream:
        return EventStreamResponse(await writer.stream(), writer.failure)
    content, own_headers = await writer.body(), {"x-finish-reason": writer.finish_reason}
    if isinstance(content, str):
        return Response(
            content, headers=own_headers, media_type="text/vtt" if body.response_format == "vtt" else "text/plain"
        )
    return json_response(content, headers=own_headers)
