"""Tells the operator why a service that is up cannot be used."""

import logging

import grpc

from tercet.runtime.transport import rpc
from tercet.v1 import PROTOCOL_REVISION
from tercet.v1.model_pb2 import ModelCard

_log = logging.getLogger(__name__)


class Complaints:
    """A link tries again many times a second, so a reason is logged only when it is new."""

    def __init__(self, service: str, address: str) -> None:
        self._service, self._address = service, address
        self._last: str | None = None

    def note(self, error: grpc.aio.AioRpcError) -> None:
        self._log(rpc.misconfiguration(error))

    def refuses(self, card: ModelCard) -> bool:
        """Whether the service is of a release that would ignore part of what it is sent, or the reverse."""
        if (theirs := card.protocol_revision) == PROTOCOL_REVISION:
            return False
        older = self._service if theirs < PROTOCOL_REVISION else "gateway"
        self._log(f"it has protocol revision {theirs}, and this gateway {PROTOCOL_REVISION}; upgrade the {older}")
        return True

    def _log(self, reason: str | None) -> None:
        if reason and reason != self._last:
            _log.error("Cannot use %s %s: %s", self._service, self._address, reason)
        self._last = reason
