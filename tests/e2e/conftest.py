import contextlib

import openai
import pytest

from tests.support.models import save_quick_chat_model
from tests.support.processes import QUICK, Redis, Tercet, serve
from tests.support.tools import TEMPLATE


@pytest.fixture(scope="package")
def shared_redis(tmp_path_factory):
    with Redis(tmp_path_factory.mktemp("redis")) as redis:
        yield redis


@pytest.fixture(scope="package")
def server(tmp_path_factory, shared_redis):
    """`tercet serve` with default settings and a real Redis."""
    with serve(tmp_path_factory.mktemp("serve"), "--redis-url", shared_redis.url) as process:
        yield process.ready()
        assert "Traceback" not in process.log, process.log


@pytest.fixture(scope="package")
def client(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0)


@pytest.fixture(scope="package")
def parsing(tmp_path_factory):
    """The real model, with a template and parsers for tool calls and reasoning."""
    flags = ["--enable-auto-tool-choice", "--tool-call-parser", "hermes", "--reasoning-parser", "qwen3"]
    flags += ["--chat-template", TEMPLATE, "--exclude-tools-when-tool-choice-none", "--trust-request-chat-template"]
    with serve(tmp_path_factory.mktemp("parsing"), *flags) as server:
        yield server.ready()
        assert "Traceback" not in server.log, server.log


@pytest.fixture(scope="session")
def quick_model(tmp_path_factory):
    return save_quick_chat_model(tmp_path_factory.mktemp("quick"))


@pytest.fixture(scope="package")
def quick_render(tmp_path_factory, quick_model):
    """Shared, as is `quick_worker`: put a gateway of your own in front, and leave both alive."""
    with Tercet(tmp_path_factory.mktemp("render"), "render", quick_model, *QUICK) as process:
        yield process


@pytest.fixture(scope="package")
def quick_worker(tmp_path_factory, quick_model):
    flags = "--num-threads", 1, "--scheduling-policy", "priority"
    with Tercet(tmp_path_factory.mktemp("worker"), "worker", quick_model, *QUICK, *flags) as process:
        yield process


@pytest.fixture
def start(tmp_path):
    """Starts a `tercet` command that ends with the test."""
    with contextlib.ExitStack() as stack:
        yield lambda *arguments, **options: stack.enter_context(Tercet(tmp_path, *arguments, **options))


@pytest.fixture
def gateway(start):
    def make(renders, workers, *flags):
        render, workers = (",".join(process.address for process in group) for group in (renders, workers))
        return start("gateway", "--render", render, "--workers", workers, *flags).healthy()

    return make


@pytest.fixture(scope="module")
def quick_server(tmp_path_factory, quick_render, quick_worker):
    addresses = "--render", quick_render.address, "--workers", quick_worker.address
    with Tercet(tmp_path_factory.mktemp("gateway"), "gateway", *addresses) as process:
        yield process.healthy()
        assert "Traceback" not in process.log + quick_render.log + quick_worker.log
