"""HTTP to a gateway, for the commands that are its clients.

It follows neither redirects nor proxy variables, so the key goes to the given host alone.
"""

import argparse
import contextlib
import json
import os
import re
import ssl
from collections.abc import Generator, Iterator
from typing import Any

import httpx
import httpx_sse

from tercet import __version__
from tercet.cli.terminal import DEFAULT_URL, one_line
from tercet.runtime.argument_types import base_url, word_list
from tercet.runtime.errors import StartupError

_SHORT_TIMEOUT_S = 10  # for connecting, and for the routes that run no model
_MAX_BODY_BYTES = 16 << 20


class ClientError(StartupError):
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
        with self._request("GET", path, _SHORT_TIMEOUT_S) as response, self.parsing(path):
            return json.loads(_read_bounded(response))

    def post(self, path: str, body: dict[str, Any], timeout_s: float) -> Any:
        with self._request("POST", path, timeout_s, json.dumps(body)) as response, self.parsing(path):
            return json.loads(_read_bounded(response))

    def events(self, path: str, body: dict[str, Any], timeout_s: float) -> Generator[Any, None, None]:
        """Closing the generator hangs up, which ends the request on the server."""
        with self._request("POST", path, timeout_s, json.dumps(body)) as response:
            for sent in httpx_sse.EventSource(response).iter_sse():
                if sent.data in ("", "[DONE]"):
                    continue
                with self.parsing(path):
                    event = sent.json()
                if message := _error_message(event):
                    raise ClientError(f"The answer failed: {message}")
                yield event

    @contextlib.contextmanager
    def parsing(self, path: str) -> Iterator[None]:
        """Wraps code that picks a reply apart. If the reply has another shape, the server is no Tercet gateway."""
        try:
            yield
        except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError):
            raise self._not_a_gateway(f"{path} answers with something else") from None

    @contextlib.contextmanager
    def _request(self, method: str, path: str, timeout_s: float, body: str | None = None) -> Iterator[httpx.Response]:
        headers, timeout = {"Content-Type": "application/json"}, httpx.Timeout(timeout_s, connect=_SHORT_TIMEOUT_S)
        response = None
        try:
            with self._http.stream(method, self.url + path, content=body, headers=headers, timeout=timeout) as response:
                yield response
        except (httpx.ConnectError, httpx.ConnectTimeout, httpx.InvalidURL, UnicodeError) as error:
            raise self._unreachable(error) from None
        except httpx.TimeoutException:
            raise ClientError(f"{self.url} has sent nothing for {timeout_s:g} s.") from None
        except httpx_sse.SSEError:
            raise self._not_a_gateway(f"{path} does not answer with a stream") from None
        except httpx.RequestError:
            how = "before the end of its reply" if response else "at once, or does not answer in HTTP"
            raise ClientError(f"{self.url} hung up {how}.") from None

    def _unreachable(self, error: Exception) -> ClientError:
        cause = error.__cause__.args[0] if error.__cause__ else error  # httpcore wraps the socket's own error
        if isinstance(cause, ssl.SSLCertVerificationError):
            advice = "SSL_CERT_FILE names the authorities to trust"
            return ClientError(f"The certificate of {self.url} is refused ({cause.verify_message}); {advice}.")
        if isinstance(cause, ssl.SSLError):
            return ClientError(f"{self.url} does not speak TLS ({cause.reason}); try http://.")
        reason = getattr(cause, "strerror", None) or error
        return ClientError(f"Cannot connect to {self.url} ({reason}); start Tercet, or check --url.")

    def _check_status(self, response: httpx.Response) -> None:
        status, message = response.status_code, None
        if status == 200:
            return
        if response.has_redirect_location:
            raise ClientError(f"{self.url} redirects to {response.headers['Location']}; give --url if you trust that.")
        if status == 401:
            problem = "refuses the API key" if "Authorization" in self._http.headers else "needs an API key"
            raise ClientError(f"{self.url} {problem}; give --api-key, or set TERCET_API_KEY.")
        with contextlib.suppress(ValueError, RecursionError):
            message = _error_message(json.loads(_read_bounded(response)))
        if status in (502, 503, 504):  # without a message, from a proxy that has no gateway behind it
            raise ClientError(f"{self.url} is not ready: {message or f'HTTP {status}.'}", status)
        if not message or message == "Not Found":  # of the route, rather than of a model
            raise self._not_a_gateway(f"{response.url.path} answers with HTTP {status}")
        raise ClientError(f"HTTP {status}: {message}", status)

    def _not_a_gateway(self, sign: str) -> ClientError:
        return ClientError(f"{self.url} does not look like Tercet ({sign}); check --url.")


def _read_bounded(response: httpx.Response) -> bytes:
    """The body of something that is no gateway may never end."""
    return next(response.iter_bytes(_MAX_BODY_BYTES), b"")


def _error_message(reply: object) -> object:
    error = reply.get("error") if isinstance(reply, dict) else None
    return error.get("message", error) if isinstance(error, dict) else error


def new_parser(command: str, description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(f"tercet {command}", "%(prog)s [flags]", description, allow_abbrev=False)
    url = os.environ.get("TERCET_URL") or DEFAULT_URL
    parser.add_argument("--url", type=base_url, default=url, help=f"By default TERCET_URL, or {DEFAULT_URL}")
    parser.add_argument("--api-key", metavar="KEY", help="By default the first in TERCET_API_KEY, or VLLM_API_KEY")
    return parser


def connect(args: argparse.Namespace) -> Client:
    return Client(args.url, api_key(args))


def api_key(args: argparse.Namespace) -> str:
    key = (_key_from_environment() if args.api_key is None else args.api_key).strip()
    if not re.fullmatch(r"[ -~]*", key):
        raise ClientError("An API key may hold only printable ASCII characters.")
    return key


def _key_from_environment() -> str:
    """As a gateway reads them, so that its own container has a key that works.

    Never OPENAI_API_KEY, which is a secret between the user and another company.
    """
    try:
        keys = word_list(os.environ.get("TERCET_API_KEY", ""))
    except ValueError:
        raise ClientError("TERCET_API_KEY must be a key, keys with commas between them, or a JSON list.") from None
    return keys[0] if keys else os.environ.get("VLLM_API_KEY", "")
