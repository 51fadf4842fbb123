"""HTTP to a gateway. It follows neither redirects nor proxy variables, so the key goes to the given host alone."""

import contextlib
import http.client
import json
import ssl
from collections.abc import Generator, Iterator
from typing import Any
from urllib.parse import quote, urlsplit

from tercet import __version__
from tercet.errors import StartupError
from tercet.terminal.screen import one_line

DEFAULT_URL = "http://127.0.0.1:8000"

_PROMPT_REPLY_S = 10  # for connecting, and for the routes that run no model
_MAX_BYTES = 16 << 20  # of a body or an event


class Failure(StartupError):
    """The message is one line, and safe to show."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(one_line(message))
        self.status = status


class Client:
    def __init__(self, url: str, api_key: str) -> None:
        self.url, self._api_key = url, api_key

    def get(self, path: str) -> Any:
        with self._request(path, None, _PROMPT_REPLY_S) as response:
            body = response.read(_MAX_BYTES)
        with self.expecting(path):
            return json.loads(body)

    def events(self, path: str, body: dict[str, Any], timeout_s: float) -> Generator[Any, None, None]:
        """Closing the generator hangs up, which ends the request on the server."""
        with self._request(path, json.dumps(body).encode(), timeout_s) as response:
            if response.headers.get_content_type() != "text/event-stream":
                raise self._stranger(f"{path} does not answer with a stream")
            # A line without its end was cut off, which the caller finds from the events that are missing.
            while (line := response.readline(_MAX_BYTES)).endswith(b"\n"):
                if line.startswith(b"data:") and (payload := line[5:].strip()):
                    if payload == b"[DONE]":
                        return
                    with self.expecting(path):
                        event = json.loads(payload)
                    if message := _error_message(event):
                        raise Failure(f"The answer failed: {message}")
                    yield event

    @contextlib.contextmanager
    def expecting(self, path: str) -> Iterator[None]:
        """For code that picks a reply apart, and may find that it has another shape."""
        try:
            yield
        except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError):
            raise self._stranger(f"{path} answers with something else") from None

    @contextlib.contextmanager
    def _request(self, path: str, body: bytes | None, timeout_s: float) -> Iterator[http.client.HTTPResponse]:
        headers = {"Content-Type": "application/json", "User-Agent": f"tercet/{__version__}"}
        headers |= {"Authorization": f"Bearer {self._api_key}"} if self._api_key else {}
        target = quote(urlsplit(self.url).path, safe="/%:@", errors="replace") + path
        with contextlib.closing(self._connect()) as connection:
            try:
                connection.sock.settimeout(timeout_s)
                with contextlib.suppress(ConnectionError):  # a refusal may come before the whole body has gone
                    connection.request("GET" if body is None else "POST", target, body, headers)
                with connection.getresponse() as response:
                    if response.status != 200:
                        raise self._refusal(path, response)
                    yield response
            except TimeoutError:
                raise Failure(f"{self.url} has sent nothing for {timeout_s:g} s.") from None
            except (OSError, http.client.IncompleteRead):
                raise Failure(f"{self.url} hung up before the end of its reply.") from None
            except (http.client.HTTPException, ValueError):
                raise self._stranger("it does not answer in HTTP") from None

    def _connect(self) -> http.client.HTTPConnection:
        parts = urlsplit(self.url)
        kind = http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
        try:
            connection = kind(parts.netloc, timeout=_PROMPT_REPLY_S)
            connection.connect()
        except ssl.SSLCertVerificationError as error:
            advice = "SSL_CERT_FILE names the authorities to trust"
            raise Failure(f"The certificate of {self.url} is refused ({error.verify_message}); {advice}.") from None
        except ssl.SSLError as error:
            raise Failure(f"{self.url} does not speak TLS ({error.reason}); try http://.") from None
        except (OSError, UnicodeError, http.client.InvalidURL) as error:
            reason = getattr(error, "strerror", None) or error
            raise Failure(f"Cannot connect to {self.url} ({reason}); start Tercet, or check --url.") from None
        return connection

    def _refusal(self, path: str, response: http.client.HTTPResponse) -> Failure:
        status, message = response.status, None
        if 300 <= status < 400:
            return Failure(f"{self.url} redirects to {response.getheader('Location')}; give --url if you trust that.")
        if status == 401:
            fault = "refuses the API key" if self._api_key else "needs an API key"
            return Failure(f"{self.url} {fault}; give --api-key, or set TERCET_API_KEY.")
        with contextlib.suppress(ValueError, RecursionError):
            message = _error_message(json.loads(response.read(_MAX_BYTES)))
        if status in (502, 503, 504):  # without a message, from a proxy that has no gateway behind it
            return Failure(f"{self.url} is not ready: {message or f'HTTP {status}.'}", status)
        if not message or message == "Not Found":  # of the route, rather than of a model
            return self._stranger(f"{path} answers with HTTP {status}")
        return Failure(f"HTTP {status}: {message}", status)

    def _stranger(self, sign: str) -> Failure:
        return Failure(f"{self.url} does not look like Tercet ({sign}); check --url.")


def _error_message(reply: object) -> object:
    error = reply.get("error") if isinstance(reply, dict) else None
    return error.get("message", error) if isinstance(error, dict) else error
