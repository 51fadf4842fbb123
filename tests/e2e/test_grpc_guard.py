"""--grpc-token and TLS on the ports of render and worker."""

import contextlib
from types import SimpleNamespace

import grpc
import pytest
import trustme
from grpc_health.v1 import health_pb2, health_pb2_grpc

from tercet.runtime.errors import StartupError
from tercet.runtime.settings import GrpcServerSettings
from tercet.runtime.transport.channels import ChannelFactory
from tercet.runtime.transport.servers import server_credentials
from tercet.v1 import pooling_pb2, render_pb2, worker_pb2
from tests.support.processes import QUICK, Tercet, eventually, free_port

TOKEN, NAME = "token-Wq55pL", "models.internal"
METHODS = {
    kind: [f"/{service.full_name}/{method.name}" for service in services for method in service.methods]
    for kind, services in {
        "render": [*render_pb2.DESCRIPTOR.services_by_name.values(), *pooling_pb2.DESCRIPTOR.services_by_name.values()],
        "worker": worker_pb2.DESCRIPTOR.services_by_name.values(),
    }.items()
}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder, authority, stranger = tmp_path_factory.mktemp("tls"), trustme.CA(), trustme.CA()
    leaf = authority.issue_cert(NAME, "localhost")
    contents = {"ca": authority.cert_pem, "cert": leaf.cert_chain_pems[0], "key": leaf.private_key_pem}
    for name, pem in (contents | {"other_ca": stranger.cert_pem, "other_key": stranger.private_key_pem}).items():
        pem.write_to_path(folder / name)
    (folder / "junk").write_text("junk")
    return folder


@pytest.fixture(scope="module")
def guarded(files, quick_model):
    flags = (
        quick_model,
        *QUICK,
        "--grpc-token",
        TOKEN,
        "--grpc-certfile",
        files / "cert",
        "--grpc-keyfile",
        files / "key",
    )
    with Tercet(files, "worker", *flags, "--num-threads", 1) as worker, Tercet(files, "render", *flags) as render:
        yield SimpleNamespace(worker=worker.ready(), render=render.ready())
        assert "Traceback" not in worker.log + render.log


@pytest.fixture
def gateway(start, guarded):
    def make(*flags, host="127.0.0.1"):
        render, worker = (f"{host}:{process.port}" for process in (guarded.render, guarded.worker))
        return start("gateway", "--render", render, "--workers", worker, *flags)

    return make


def test_the_right_token_and_authority_serve_under_the_name_that_was_resolved(gateway, files):
    server = gateway("--grpc-token", TOKEN, "--grpc-ca-file", files / "ca", host="localhost").healthy()
    assert server.chat("Hello", max_tokens=4, ignore_eos=True)["usage"]["completion_tokens"] == 4
    assert "Cannot use" not in server.log


@pytest.mark.parametrize("kind", METHODS)
def test_every_method_but_health_needs_the_token(guarded, files, kind):
    credentials = grpc.ssl_channel_credentials((files / "ca").read_bytes())
    options = [("grpc.ssl_target_name_override", NAME), ("grpc.enable_http_proxy", 0)]
    with grpc.secure_channel(getattr(guarded, kind).address, credentials, options) as channel:

        def code(method, given):
            call = channel.stream_stream(method)(iter([b""]), metadata=[("authorization", given)] if given else [])
            with contextlib.suppress(grpc.RpcError):
                list(call)
            return call.code()

        for method in METHODS[kind]:
            for wrong in (None, "Bearer wrong", TOKEN, f"Bearer {TOKEN[:-1]}", f"Bearer {TOKEN}x"):
                assert code(method, wrong) == grpc.StatusCode.UNAUTHENTICATED, (method, wrong)
        assert code(METHODS[kind][0], f"Bearer {TOKEN}") == grpc.StatusCode.OK
        health, request = health_pb2_grpc.HealthStub(channel), health_pb2.HealthCheckRequest()
        assert (
            health.Check(request).status == next(health.Watch(request)).status == health_pb2.HealthCheckResponse.SERVING
        )


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        (f"--grpc-token wrong --grpc-ca-file ca --grpc-server-name {NAME}", "its --grpc-token is not this gateway's"),
        (f"--grpc-token {TOKEN} --grpc-ca-file other_ca --grpc-server-name {NAME}", "not signed by --grpc-ca-file"),
        (f"--grpc-token {TOKEN} --grpc-ca-file ca", "for another name; set --grpc-server-name"),
        (f"--grpc-token {TOKEN}", "if it has --grpc-certfile"),
    ],
    ids=["token", "authority", "name", "plain"],
)
def test_a_gateway_that_is_refused_says_why(gateway, files, flags, reason):
    server = gateway(*(files / word if word.endswith("ca") else word for word in flags.split())).ready()
    for kind in ("render", "worker"):
        line = eventually(lambda kind=kind: [line for line in server.log.split("\n") if f"Cannot use {kind}" in line])[
            0
        ]
        assert reason in line
    assert server.health() == server.http.post("/v1/completions", json={"prompt": "Hello"}).status_code == 503
    assert server.log.count("Cannot use") == 2
    assert TOKEN not in server.log


def test_a_gateway_that_wants_tls_of_a_plain_service_says_so(start, quick_render, files):
    server = start("gateway", "--render", quick_render.ready().address, "--grpc-ca-file", files / "ca")
    server.wait_for("it does not speak TLS")


@pytest.mark.parametrize(
    ("certificate", "key", "reason"),
    [
        ("cert", None, "go together"),
        (None, "key", "go together"),
        ("missing", "key", "No such file"),
        ("junk", "key", "Cannot load"),
        ("cert", "junk", "Cannot load"),
        ("cert", "other_key", "KEY_VALUES_MISMATCH"),
    ],
)
def test_a_bad_certificate_is_explained(files, certificate, key, reason):
    settings = GrpcServerSettings(grpc_certfile=certificate and files / certificate, grpc_keyfile=key and files / key)
    with pytest.raises(StartupError, match=reason):
        server_credentials(settings)


def test_a_bad_authority_is_explained(files):
    for name in ("missing", "junk", "key"):
        with pytest.raises(StartupError, match="Cannot load --grpc-ca-file"):
            ChannelFactory(ca_file=files / name)
    with pytest.raises(StartupError, match="needs --grpc-ca-file"):
        ChannelFactory(server_name=NAME)


def test_each_service_stops_on_a_bad_certificate_before_it_looks_for_its_model(start, files):
    flags = "./no-model", "--grpc-certfile", files / "cert", "--grpc-keyfile", files / "other_key"
    for process, flag in [
        (start("render", *flags), "--grpc-certfile"),
        (start("worker", *flags), "--grpc-certfile"),
        (start("gateway", "--render", f"127.0.0.1:{free_port()}", "--grpc-ca-file", files / "junk"), "--grpc-ca-file"),
    ]:
        assert process.popen.wait(60) == 1
        [line] = process.log.splitlines()
        assert f"Cannot load {flag}" in line
