"""A gateway's gRPC channels, which carry the shared token and use TLS if asked to."""

import ssl
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import Any, cast
from urllib.parse import quote

import grpc

from tercet.runtime import logs, tracing
from tercet.runtime.errors import StartupError
from tercet.runtime.transport.rpc import LIMITS, REQUEST_ID

_CHANNEL_OPTIONS = [
    ("grpc.enable_http_proxy", 0),  # a proxy set for model downloads is not for traffic between services
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 200),
]


class ChannelFactory:
    def __init__(self, token: str | None = None, ca_file: Path | None = None, server_name: str | None = None) -> None:
        self._token, self._server_name, self._ca_file = token, server_name, ca_file
        if server_name and not ca_file:
            raise StartupError("--grpc-server-name needs --grpc-ca-file, which turns TLS on.")
        if ca_file:
            try:
                ssl.create_default_context(cafile=ca_file)
            except OSError as error:
                raise StartupError(f"Cannot load --grpc-ca-file ({error}); check the file.") from None
            self._credentials = grpc.ssl_channel_credentials(ca_file.read_bytes())

    def open(self, address: str, host: str = "") -> grpc.aio.Channel:
        """`host` is the name that resolved to the address."""
        options: list[tuple[str, Any]] = [*LIMITS, *_CHANNEL_OPTIONS]
        if not self._ca_file:
            channel = grpc.aio.insecure_channel(address, options)
        else:
            if name := self._server_name or host:
                options.append(("grpc.ssl_target_name_override", name))
            channel = grpc.aio.secure_channel(address, self._credentials, options)
        return cast(grpc.aio.Channel, _MetadataChannel(channel, self._token))


class _MetadataChannel(AbstractAsyncContextManager[Any]):
    """A channel whose calls carry the token, the trace and the request's id. gRPC's own interceptors could do this, but
    they put a Python generator in the way of every message of a stream."""

    def __init__(self, channel: grpc.aio.Channel, token: str | None) -> None:
        self._channel, self._fixed = channel, {"authorization": f"Bearer {token}"} if token else {}

    async def __aexit__(self, *_: object) -> None:
        await self._channel.close()

    def unary_unary(self, *method: Any, **options: Any) -> Callable[..., Any]:
        return self._with_metadata(self._channel.unary_unary(*method, **options))

    def unary_stream(self, *method: Any, **options: Any) -> Callable[..., Any]:
        return self._with_metadata(self._channel.unary_stream(*method, **options))

    def stream_stream(self, *method: Any, **options: Any) -> Callable[..., Any]:
        return self._with_metadata(self._channel.stream_stream(*method, **options))

    def _with_metadata(self, start: Callable[..., Any]) -> Callable[..., Any]:
        def call(*request: Any, **options: Any) -> Any:
            metadata = self._fixed | tracing.headers() | {REQUEST_ID: quote(logs.request_id.get())}
            return start(*request, metadata=tuple(metadata.items()), **options)

        return call
