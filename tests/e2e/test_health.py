"""Liveness and readiness through each service's life, over the gRPC health protocol and over HTTP."""

import contextlib
import os
import queue
import shutil
import signal
import socket

import grpc
import httpx
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from tercet.v1 import render_pb2, worker_pb2
from tercet.v1.worker_pb2_grpc import WorkerStub
from tests.support.processes import QUICK, eventually, free_port

SERVING, NOT_SERVING = health_pb2.HealthCheckResponse.SERVING, health_pb2.HealthCheckResponse.NOT_SERVING
CLOSED = grpc.StatusCode.UNAVAILABLE
LOADING = {"live": (200, CLOSED), "ready": (503, CLOSED)}
WARM = {"live": (200, SERVING), "ready": (200, SERVING)}
STUCK = {"live": (503, NOT_SERVING), "ready": (503, NOT_SERVING)}
DRAINING = {"live": (200, SERVING), "ready": (503, NOT_SERVING)}


class Probes:
    def __init__(self, start, *arguments):
        port = free_port()
        self.process = start(*arguments, *QUICK, "--http-port", port)
        self.side = httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=60)

    def channel(self):
        options = [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0)]
        return grpc.insecure_channel(self.process.address, options)

    def http(self, path):
        with contextlib.suppress(httpx.TransportError):
            return self.side.get(path).status_code

    def grpc(self, service):
        with self.channel() as channel:
            try:
                return health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(service=service)).status
            except grpc.RpcError as error:
                return error.code()

    def state(self):
        return {"live": (self.http("/live"), self.grpc("liveness")), "ready": (self.http("/health"), self.grpc(""))}

    def reach(self, state):
        eventually(lambda: self.state() == state, 240)
        assert self.grpc("readiness") == state["ready"][1]


def watch(channel, service):
    replies = health_pb2_grpc.HealthStub(channel).Watch(health_pb2.HealthCheckRequest(service=service), timeout=200)
    return (reply.status for reply in replies)


def test_a_worker_and_its_gateway_while_it_loads_serves_sticks_and_drains(start, quick_model, quick_render):
    worker = Probes(start, "worker", quick_model, "--num-threads", 1, "--step-timeout", 2, "--shutdown-timeout", 200)
    gateway = start("gateway", "--render", quick_render.address, "--workers", worker.process.address)
    [engine] = eventually(
        lambda: [p for p in worker.process.descendants() if "engine_process" in str(p.cmdline())], 240
    )
    engine.suspend()
    assert worker.state() == LOADING
    eventually(gateway.ready().health)
    assert (gateway.health(), gateway.http.get("/live").status_code) == (503, 200)
    engine.resume()

    worker.reach(WARM)
    assert worker.grpc("tercet.v1.Other") == grpc.StatusCode.NOT_FOUND
    assert worker.http("/other") == 404
    gateway.healthy()
    probes = gateway.http.get("/ping"), gateway.http.post("/ping"), gateway.http.get("/health?model=quick")
    assert [(probe.status_code, probe.content) for probe in probes] == [(200, b"")] * 3
    assert gateway.http.get("/health?model=other").status_code == 503

    with worker.channel() as channel:
        liveness = watch(channel, "liveness")
        assert next(liveness) == SERVING
        engine.suspend()
        assert next(liveness) == NOT_SERVING
        assert worker.state() == STUCK
        eventually(lambda: gateway.health() == 503)
        assert gateway.http.get("/live").status_code == 200
        engine.resume()
        assert next(liveness) == SERVING
        worker.reach(WARM)
        assert gateway.healthy().complete("Hello", max_tokens=2, ignore_eos=True)["usage"]["completion_tokens"] == 2

        requests = queue.Queue()
        stream = WorkerStub(channel).Generate(iter(requests.get, None))  # as a gateway with a request there would
        assert isinstance(next(stream), worker_pb2.GenerateResponse)
        worker.process.popen.send_signal(signal.SIGTERM)
        worker.reach(DRAINING)
        eventually(lambda: gateway.health() == 503)
        requests.put(None)
        assert worker.process.popen.wait(60) == 0


def test_a_render_service_while_it_loads_serves_and_drains(start, quick_model, tmp_path):
    folder = shutil.copytree(quick_model, tmp_path / "model")
    config = (folder / "config.json").rename(tmp_path / "config.json")
    os.mkfifo(folder / "config.json")
    render = Probes(start, "render", folder, "--shutdown-timeout", 200)
    with (folder / "config.json").open("wb") as pipe:  # opens once render is reading it
        assert render.state() == LOADING
        pipe.write(config.read_bytes())
        config.rename(folder / "config.json")
    render.reach(WARM)

    with render.channel() as channel:
        with pytest.raises(grpc.RpcError):
            channel.unary_unary("/tercet.v1.Render/Encode")(render_pb2.EncodeRequest().SerializeToString())
        assert 'tercet:rpc_duration_seconds_count{code="FAILED_PRECONDITION",method="Render/Encode"} 1' in (
            render.side.get("/metrics").text
        )
        late = queue.Queue()
        call = channel.stream_unary("/tercet.v1.Render/Describe").future(iter(late.get, None))
        readiness = watch(channel, "")
        assert next(readiness) == SERVING
        render.process.popen.send_signal(signal.SIGTERM)
        assert list(readiness) == [NOT_SERVING]  # it ends, or it would hold up the exit
        render.reach({"live": (200, CLOSED), "ready": (503, CLOSED)})
        late.put(b""), late.put(None)
        assert render_pb2.DescribeResponse.FromString(call.result(60)).model.names == ["quick"]
    assert render.process.popen.wait(60) == 0


def test_a_gateway_fails_its_health_but_serves_during_its_shutdown_delay(gateway, quick_render, quick_worker):
    server = gateway([quick_render], [quick_worker], "--shutdown-delay", 200)
    server.popen.send_signal(signal.SIGTERM)
    eventually(lambda: server.health() == 503)
    with httpx.Client(base_url=server.url, trust_env=False, timeout=60) as newcomer:
        assert newcomer.get("/live").status_code == 200
        reply = newcomer.post("/v1/completions", json={"prompt": "Hello", "max_tokens": 3, "ignore_eos": True})
        assert reply.json()["usage"]["completion_tokens"] == 3
        assert reply.headers["connection"] == "close"  # so that a client's next request goes to another gateway
    server.popen.send_signal(signal.SIGINT)
    assert server.popen.wait(60) == 0


def test_a_taken_side_port_stops_start_up(start, quick_model):
    with socket.create_server(("127.0.0.1", port := free_port())):
        render = start("render", quick_model, "--http-port", port)
        assert render.popen.wait(60) == 1
    assert render.log.endswith("choose another --host or --http-port.\n")
