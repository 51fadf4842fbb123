"""Sends a round's requests to one server.

It uses aiohttp, since httpx and httpx-sse take two to three times the CPU for each event, and might set the pace.
"""

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import aiohttp
import orjson

from tercet.cli.bench.events import EventReader, RequestFailure, RequestMetrics, error_message
from tercet.cli.bench.workloads import SampleRequest
from tercet.runtime.errors import StartupError

_FIELDS = {
    # Servers' own defaults differ, and so would the cost of sampling.
    "temperature": 1.0,
    "top_k": 40,
    "top_p": 0.95,
    "min_p": 0.0,
    "ignore_eos": True,
    "stream": True,
    "stream_options": {"include_usage": True},
}
_CONNECT_TIMEOUT_S = 10
_IDLE_S = 1  # sooner than servers close an idle connection, so that no request goes out on one that is closing


class Round(NamedTuple):
    seconds: float
    client_cpu_s: float
    answers: list[RequestMetrics]
    failures: list[RequestFailure]


@dataclass(frozen=True)
class Server:
    url: str  # without /v1
    model: str | None = None
    api_key: str | None = field(default=None, repr=False)
    chat: bool = False
    extra_body: dict[str, Any] = field(default_factory=dict)
    timeout_s: float = 600

    async def with_model(self) -> Self:
        """Takes the first model that the server lists, unless one was named."""
        if self.model:
            return self
        try:
            with _as_failure():
                async with (
                    self._session(min(self.timeout_s, _CONNECT_TIMEOUT_S)) as session,
                    session.get(f"{self.url}/v1/models", allow_redirects=False) as response,
                ):
                    await _check_status(response)
                    return replace(self, model=str(orjson.loads(await response.read())["data"][0]["id"]))
        except RequestFailure as failure:
            raise StartupError(f"Cannot list the models at {self.url}/v1/models ({failure}).") from None
        except (ValueError, LookupError, TypeError):
            raise StartupError(f"{self.url}/v1/models lists no model; check the URL, or name the model.") from None

    async def run(
        self, samples: list[SampleRequest], concurrency: int | None, on_end: Callable[[], object] = lambda: None
    ) -> Round:
        bodies = [self._body(sample) for sample in samples]  # before the clock starts
        answers, failures = list[RequestMetrics](), list[RequestFailure]()
        slots = asyncio.Semaphore(concurrency or len(samples))

        async def ask(sample: SampleRequest, body: bytes, since: float) -> None:
            try:
                answers.append((await self._stream(session, body, since)).answer(sample))
            except RequestFailure as failure:
                failures.append(failure)
            slots.release()
            on_end()

        started, cpu_s = time.perf_counter(), time.process_time()
        async with self._session(self.timeout_s) as session, asyncio.TaskGroup() as requests:
            for sample, body in zip(samples, bodies, strict=True):
                due = float("inf") if sample.due_s is None else started + sample.due_s
                if sample.due_s:
                    await asyncio.sleep(due - time.perf_counter())
                await slots.acquire()
                # A request that had to wait here is timed from when it was due, or a slow server would look quick.
                requests.create_task(ask(sample, body, min(due, time.perf_counter())))
        return Round(time.perf_counter() - started, time.process_time() - cpu_s, answers, failures)

    def _session(self, timeout_s: float) -> aiohttp.ClientSession:
        headers = {"Content-Type": "application/json", "Accept-Encoding": "identity"}
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_IDLE_S),
            headers=headers | ({"Authorization": f"Bearer {self.api_key}"} if self.api_key else {}),
            timeout=aiohttp.ClientTimeout(total=timeout_s, sock_connect=_CONNECT_TIMEOUT_S),
            cookie_jar=aiohttp.DummyCookieJar(),
        )

    def _body(self, sample: SampleRequest) -> bytes:
        prompt = {"messages": [{"role": "user", "content": sample.prompt}]} if self.chat else {"prompt": sample.prompt}
        body = {"model": self.model, **prompt, "max_tokens": sample.output_tokens, "seed": sample.seed, **_FIELDS}
        return orjson.dumps({name: value for name, value in (body | self.extra_body).items() if value is not None})

    async def _stream(self, session: aiohttp.ClientSession, body: bytes, since: float) -> EventReader:
        reader, url = EventReader(since), f"{self.url}/v1/{'chat/completions' if self.chat else 'completions'}"
        with _as_failure():
            async with session.post(url, data=body, allow_redirects=False) as response:
                await _check_status(response)
                while data := await response.content.readany():
                    reader.feed(data, time.perf_counter())
        return reader


async def _check_status(response: aiohttp.ClientResponse) -> None:
    if response.status != 200:
        advice = "; check the API key" if response.status == 401 else ""
        raise RequestFailure(f"HTTP {response.status}", error_message(await response.read()) + advice)


@contextlib.contextmanager
def _as_failure() -> Iterator[None]:
    try:
        yield
    except TimeoutError:
        raise RequestFailure("timeout", "the reply did not come, or did not end, in time") from None
    except aiohttp.ClientConnectorError as error:
        raise RequestFailure("cannot connect", str(error.os_error)) from None
    except aiohttp.ClientError as error:
        raise RequestFailure("connection lost", " ".join(str(error).split()) or type(error).__name__) from None
