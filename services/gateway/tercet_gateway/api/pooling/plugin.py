"""Takes `data` through the plugin in render, and the plugin's prompts through a worker in between."""

import asyncio
import contextlib

import orjson

from tercet.runtime.errors import InvalidRequest, Unavailable
from tercet.v1 import pooling_pb2 as pb
from tercet.v1.pooling_pb2_grpc import PoolingRenderStub
from tercet.v1.worker_pb2 import PoolResponse
from tercet_gateway.api.pooling.job import PoolingJob
from tercet_gateway.api.pooling.request import PoolingRequest
from tercet_gateway.fleet.render_link import RENDER_TIMEOUT_S, RenderLink

_INPUT_FIELDS = ("instruction", "prompt_name", "input_type", "chat_template", "chat_template_kwargs")


async def process(job: PoolingJob, body: PoolingRequest) -> bytes:
    """The reply's `data`, as JSON."""
    if not job.model.description.plugin:
        raise InvalidRequest(f"{job.model.name} has no IO processor plugin (--io-processor-plugin).", param="task")
    if body.data is None or body.input is not None or body.messages is not None:
        raise InvalidRequest("The task plugin takes data, and neither input nor messages.", param="data")
    if unused := [name for name in _INPUT_FIELDS if getattr(body, name)]:
        raise InvalidRequest(
            f"{unused[0]} would not reach the model, since the plugin makes its inputs.", param=unused[0]
        )
    start = pb.ProcessStart(
        data_json=orjson.dumps(body.data),
        fitting=job.fitting(),
        dimensions=job.dimensions(body.dimensions) or None,
        use_activation=body.use_activation,
    )
    return await job.pipeline.fleet.ask_render(job.model, lambda link: _run(job, start, link))


async def _run(job: PoolingJob, start: pb.ProcessStart, link: RenderLink) -> bytes:
    call = PoolingRenderStub(link.channel).Process()  # with no deadline, since a worker's queue lies within it

    async def ask(request: pb.ProcessRequest) -> pb.ProcessResponse:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(RENDER_TIMEOUT_S):
                with contextlib.suppress(asyncio.InvalidStateError):  # the call has ended, and `read` says how
                    await call.write(request)
                if isinstance(response := await call.read(), pb.ProcessResponse):
                    return response
        raise Unavailable("The plugin is not answering.")

    try:
        work = (await ask(pb.ProcessRequest(start=start))).work
        use_activation = work.use_activation if work.HasField("use_activation") else None
        outputs = await job.pool(work.inputs, use_activation, job.dimensions(work.dimensions or None))
        pooled = PoolResponse(outputs=[output.tobytes() for output in outputs])
        return (await ask(pb.ProcessRequest(outputs=pooled))).result_json
    finally:
        call.cancel()
