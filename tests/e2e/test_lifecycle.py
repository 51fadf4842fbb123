"""Where a service listens, what it needs before it may, and that it always stops."""

import signal
import socket
import subprocess
import sys

import httpx
import pytest

from tercet.runtime import lifecycle
from tests.support.processes import Process, eventually, free_port

GATEWAY = "gateway", "--render", "127.0.0.1:1"


@pytest.mark.parametrize("host", ["0.0.0.0", "::"])
@pytest.mark.parametrize(
    ("command", "advice"),
    [
        (GATEWAY, "--api-key"),
        (("serve", "./model", "--grpc-token", "Xk29fj3kdlq0"), "--api-key"),
        (("render", "./model"), "--grpc-token"),
        (("worker", "./model"), "--grpc-token"),
    ],
)
def test_the_network_is_not_served_without_a_guard(start, command, advice, host):
    service = start(*command, environment={"TERCET_HOST": host})
    assert service.popen.wait(60) == 1
    assert f"set {advice}" in service.log
    assert "--allow-unauthenticated" in service.log


@pytest.mark.parametrize(
    ("flags", "status"), [(["--allow-unauthenticated"], 200), (["--api-key", "Xk29fj3kdlq0"], 401)]
)
def test_the_wildcard_of_ipv6_takes_both_families(start, flags, status):
    gateway = start(*GATEWAY, "--host", "::", *flags).ready()
    for host in ("127.0.0.1", "[::1]"):
        assert httpx.get(f"http://{host}:{gateway.port}/v1/models", trust_env=False, timeout=60).status_code == status


def test_what_counts_as_loopback():
    assert all(map(lifecycle.is_loopback, ("localhost", "127.0.0.1", "127.8.9.10", "::1")))
    assert not any(map(lifecycle.is_loopback, ("0.0.0.0", "0", "::", "", "192.0.2.1")))


HANGS = """
import asyncio, ctypes, sys, types
from tercet.runtime import lifecycle

lifecycle._EXIT_S = 1

async def serve():
    shutdown = lifecycle.Shutdown(types.SimpleNamespace(shutdown_timeout=0.1))
    print("ready", flush=True)
    await shutdown.requested.wait()
    ctypes.PyDLL(None).sleep(1000)  # with the GIL

asyncio.run(serve())
"""


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_service_that_hangs_while_it_stops_is_ended_and_says_where(tmp_path, number):
    with Process([sys.executable, "-c", HANGS], tmp_path, 0) as service:
        service.wait_for("ready").popen.send_signal(number)
        assert service.popen.wait(60) == 1
        assert "line 11 in serve" in service.log


def test_a_child_that_hangs_ends_when_its_supervisor_has_gone():
    program = "import signal, time; from tercet.runtime import lifecycle as l; l._EXIT_S = 1; "
    program += "signal.signal(signal.SIGINT, signal.SIG_IGN); l.follow_supervisor(); time.sleep(1000)"
    command = ["env", f"{lifecycle.SUPERVISED}=1", sys.executable, "-c", program]
    assert subprocess.run(command, input=b"", capture_output=True, timeout=60).returncode == 1


def test_a_gateway_stops_by_itself_while_its_services_are_unreachable(start):
    """Calls that fail at once can swallow a cancellation, which would leave the deadline to end it."""
    gone = ",".join(f"127.0.0.1:{free_port()}" for _ in range(100))
    gateway = start("gateway", "--render", gone, "--workers", gone)
    eventually(lambda: gateway.ready().health() == 503)
    with socket.create_connection(("127.0.0.1", gateway.port)):
        gateway.popen.send_signal(signal.SIGINT)
        assert gateway.popen.wait(60) == 0, gateway.log
