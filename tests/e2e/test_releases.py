"""Services of two releases, side by side."""

from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from tercet.v1 import PROTOCOL_REVISION, render_pb2, render_pb2_grpc, worker_pb2, worker_pb2_grpc
from tests.support.processes import eventually


@pytest.mark.parametrize(("revision", "older"), [(0, "worker"), (PROTOCOL_REVISION + 1, "gateway")])
def test_a_gateway_refuses_another_revision_and_serves_with_its_own(start, quick_render, quick_worker, revision, older):
    """The others describe the same model, as those of release 0.1.0 would, which state no revision."""
    with grpc.insecure_channel(quick_render.ready().address, [("grpc.enable_http_proxy", 0)]) as channel:
        description = render_pb2_grpc.RenderStub(channel).Describe(render_pb2.DescribeRequest(), timeout=60)
    description.model.protocol_revision = revision

    class Other(render_pb2_grpc.RenderServicer, worker_pb2_grpc.WorkerServicer):
        def Describe(self, request, context):
            return description

        def Generate(self, requests, context):
            yield worker_pb2.GenerateResponse(info=worker_pb2.WorkerInfo(model=description.model))
            list(requests)

    server = grpc.server(ThreadPoolExecutor(4))
    render_pb2_grpc.add_RenderServicer_to_server(Other(), server)
    worker_pb2_grpc.add_WorkerServicer_to_server(Other(), server)
    other = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    try:
        addresses = "--render", other, quick_render.address, "--workers", other, quick_worker.address
        gateway = start("gateway", *addresses).healthy()
        eventually(lambda: gateway.log.count("Cannot use") == 2)
        assert f"worker {other}: it has protocol revision {revision}," in gateway.log
        assert f"upgrade the {older}" in gateway.log
        assert (gateway.metric("tercet:workers"), gateway.metric("tercet:renders")) == (1, 1)
        assert gateway.complete("The", max_tokens=2, ignore_eos=True)["usage"]["completion_tokens"] == 2
    finally:
        server.stop(None)
