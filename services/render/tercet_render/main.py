"""`tercet render`"""

import logging
import os
import sys

import uvloop

from tercet.model.config import ModelConfig
from tercet.model.fetch import fetch_model
from tercet.runtime import lifecycle, tracing
from tercet.runtime.errors import StartupError
from tercet.runtime.settings import RenderServerSettings, RenderSettings
from tercet.runtime.transport import servers
from tercet.runtime.transport.health import Health
from tercet.v1.pooling_pb2_grpc import PoolingRenderServicer, add_PoolingRenderServicer_to_server
from tercet.v1.render_pb2_grpc import RenderServicer, add_RenderServicer_to_server

_log = logging.getLogger(__name__)


def run(settings: RenderServerSettings) -> None:
    health = Health()
    if settings.http_port:
        health.serve_http(settings.host, settings.http_port)
    servers.check(settings)
    tracing.configure("render", settings.otlp_traces_endpoint)
    # transformers imports torch wherever it finds it, at a cost of seconds and hundreds of megabytes.
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    with lifecycle.importing():
        from tercet_render.renderer import Renderer
        from tercet_render.service import PoolingService, RenderService

        model = fetch_model(settings, weights=False)
        renderer, pooling, splitter = Renderer(model, settings, save_tokenizer=True), None, None
        if model.transcribes:
            from tercet_render.speech.splitter import RecordingSplitter

            splitter = RecordingSplitter(model, renderer.tokenizer, settings)
            renderer.description.speech.CopyFrom(splitter.format)
        renderer.description.plugin = name = plugin_name(model, settings)
    if model.pooling:
        from tercet_render.pooling.plugin import PluginRunner
        from tercet_render.pooling.preprocessor import PoolingPreprocessor

        preprocessor = PoolingPreprocessor(renderer, model, settings)
        processor = PluginRunner(name, model, preprocessor) if name else None
        pooling = PoolingService(preprocessor, processor, log_refusals=settings.log_error_stack)
    service = RenderService(renderer, splitter, log_refusals=settings.log_error_stack)
    uvloop.run(_serve(service, pooling, settings, health))


async def _serve(
    service: RenderServicer, pooling: PoolingRenderServicer | None, settings: RenderServerSettings, health: Health
) -> None:
    shutdown = lifecycle.Shutdown(settings)
    server = servers.new_server(settings)
    add_RenderServicer_to_server(service, server)
    if pooling:
        add_PoolingRenderServicer_to_server(pooling, server)
    await health.start(server)
    _log.info("Render for %s is on %s", settings.names[0], lifecycle.host_port(settings.host, settings.port))

    async def until_drained() -> None:
        await shutdown.requested.wait()
        await shutdown.drain(health.stop(server, settings.shutdown_timeout), settings.shutdown_timeout)

    await lifecycle.first_of(health.run(), until_drained())
    await server.stop(None)


def plugin_name(model: ModelConfig, settings: RenderSettings) -> str:
    """The IO processor plugin's name. Empty without one."""
    name = str(settings.io_processor_plugin or model.hf_config.get("io_processor_plugin") or "")
    if name and model.pooling is None:
        raise StartupError(f"The IO processor plugin {name!r} needs a model that pools; set --runner pooling.")
    return name
