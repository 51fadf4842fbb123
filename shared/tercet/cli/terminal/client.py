"""HTTP to a gateway. It follows neither redirects nor proxy variables, so the key goes to the given host alone."""

import contextlib
import json
import ssl
from collections.abc import Generator, Iterator
from typing import Any

import httpx
import httpx_sse

from tercet import __version__
from tercet.cli.terminal.screen import one_line
from tercet.runtime.errors import StartupError

DEFAULT_URL = "http://127.0.0.1:8000"

_PROMPT_REPLY_S = 10  # for connecting, and for the routes that run no model
_MAX_BODY_BYTES = 16 << 20


class Failure(StartupError):
    """The message is one line, and safe to show."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(one_line(message))
        self.status = status


class Client:
    def __init__(self, url: str, api_key: str) -> None:
        self.url = url
        # A proxy that compressed a stream would hold its events back.
        headers = {"User-Agent": f"tercet/{__version__}", "Accept-Encoding": "identity"}
        headers |= {"Authorization": f"Bearer {api_key}"} if api_key else {}
        self._http = httpx.Client(
            headers=headers,
            verify=ssl.create_default_context(),  # which trusts the system's authorities, or those in SSL_CERT_FILE
            trust_env=False,
            event_hooks={"response": [self._check_status]},
        )

    def get(self, path: str) -> Any:
        with self._request("GET", path, _PROMPT_REPLY_S) as response, self.expecting(path):
            return json.loads(_start_of(response))

    def events(self, path: str, body: dict[str, Any], timeout_s: float) -> Generator[Any, None, None]:
        """Closing the generator hangs up, which ends the request on the server."""
        with self._request("POST", path, timeout_s, json.dumps(body)) as response:
            for sent in httpx_sse.EventSource(response).iter_sse():
                if sent.data in ("", "[DONE]"):
                    continue
                with self.expecting(path):
                    event = sent.json()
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
    def _request(self, method: str, path: str, timeout_s: float, body: str | None = None) -> Iterator[httpx.Response]:
        headers, timeout = {"Content-Type": "application/json"}, httpx.Timeout(timeout_s, connect=_PROMPT_REPLY_S)
        response = None
        try:
            with self._http.stream(method, self.url + path, content=body, headers=headers, timeout=timeout) as response:
                yield response
        except (httpx.ConnectError, httpx.ConnectTimeout, httpx.InvalidURL, UnicodeError) as error:
            raise self._unreachable(error) from None
        except httpx.TimeoutException:
            raise Failure(f"{self.url} has sent nothing for {timeout_s:g} s.") from None
        except httpx_sse.SSEError:
            raise self._stranger(f"{path} does not answer with a stream") from None
        except httpx.RequestError:
            how = "before the end of its reply" if response else "at once, or does not answer in HTTP"
            raise Failure(f"{self.url} hung up {how}.") from None

    def _unreachable(self, error: Exception) -> Failure:
        cause = error.__cause__.args[0] if error.__cause__ else error  # httpcore wraps the socket's own error
        if isinstance(cause, ssl.SSLCertVerificationError):
            advice = "SSL_CERT_FILE names the authorities to trust"
            return Failure(f"The certificate of {self.url} is refused ({cause.verify_message}); {advice}.")
        if isinstance(cause, ssl.SSLError):
            return Failure(f"{self.url} does not speak TLS ({cause.reason}); try http://.")
        reason = getattr(cause, "strerror", None) or error
        return Failure(f"Cannot connect to {self.url} ({reason}); start Tercet, or check --url.")

    def _check_status(self, response: httpx.Response) -> None:
        if response.status_code != 200:
            raise self._refusal(response)

    def _refusal(self, response: httpx.Response) -> Failure:
        status, message = response.status_code, None
        if response.has_redirect_location:
            return Failure(f"{self.url} redirects to {response.headers['Location']}; give --url if you trust that.")
        if status == 401:
            fault = "refuses the API key" if "Authorization" in self._http.headers else "needs an API key"
            return Failure(f"{self.url} {fault}; give --api-key, or set TERCET_API_KEY.")
        with contextlib.suppress(ValueError, RecursionError):
            message = _error_message(json.loads(_start_of(response)))
        if status in (502, 503, 504):  # without a message, from a proxy that has no gateway behind it
            return Failure(f"{self.url} is not ready: {message or f'HTTP {status}.'}", status)
        if not message or message == "Not Found":  # of the route, rather than of a model
            return self._stranger(f"{response.url.path} answers with HTTP {status}")
        return Failure(f"HTTP {status}: {message}", status)

    def _stranger(self, sign: str) -> Failure:
        return Failure(f"{self.url} does not look like Tercet ({sign}); check --url.")


def _start_of(response: httpx.Response) -> bytes:
    """The body of something that is no gateway may never end."""
    return next(response.iter_bytes(_MAX_BODY_BYTES), b"")


def _error_message(reply: object) -> object:
    error = reply.get("error") if isinstance(reply, dict) else None
    return error.get("message", error) if isinstance(error, dict) else error
