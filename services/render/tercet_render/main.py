"""`tercet render`"""

import logging
import os
import sys

import uvloop

from tercet import lifecycle, rpc
from tercet.model_files import ModelFiles
from tercet.settings import RenderSettings
from tercet.v1.render_pb2_grpc import RenderServicer, add_RenderServicer_to_server

_log = logging.getLogger(__name__)


def run(settings: RenderSettings) -> None:
    # transformers imports torch wherever it finds it, at a cost of seconds and hundreds of megabytes.
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    from tercet_render.renderer import Renderer
    from tercet_render.service import RenderService

    renderer = Renderer(ModelFiles.fetch(settings, weights=False), settings)
    uvloop.run(_serve(RenderService(renderer, log_refusals=settings.log_error_stack), settings))


async def _serve(service: RenderServicer, settings: RenderSettings) -> None:
    shutdown = lifecycle.Shutdown()
    server = rpc.new_server(settings.host, settings.port)
    add_RenderServicer_to_server(service, server)
    await server.start()
    _log.info("Render for %s is on %s", settings.names[0], rpc.host_port(settings.host, settings.port))
    await shutdown.requested.wait()
    await shutdown.drain(server.stop(settings.shutdown_timeout), settings.shutdown_timeout)
    await server.stop(None)
