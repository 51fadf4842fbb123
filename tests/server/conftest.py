import openai
import pytest

from tests.support.processes import Redis, serve


@pytest.fixture(scope="session")
def shared_redis(tmp_path_factory):
    with Redis(tmp_path_factory.mktemp("redis")) as redis:
        yield redis


@pytest.fixture(scope="session")
def server(tmp_path_factory, shared_redis):
    """`tercet serve` with default settings and a real Redis."""
    with serve(tmp_path_factory.mktemp("serve"), "--redis-url", shared_redis.url) as process:
        yield process.ready()
        assert "Traceback" not in process.log, process.log


@pytest.fixture(scope="session")
def client(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0)
