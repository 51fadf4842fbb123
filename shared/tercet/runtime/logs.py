"""One log format for every process, on standard error: a line of text, or of JSON."""

import json
import logging
import os
import sys
import threading
from contextvars import ContextVar
from datetime import UTC, datetime

request_id: ContextVar[str] = ContextVar("request_id", default="")
trace_id: ContextVar[str] = ContextVar("trace_id", default="")


class _JsonLines(logging.Formatter):
    def __init__(self, service: str) -> None:
        super().__init__()
        self._service = service

    def format(self, record: logging.LogRecord) -> str:
        fields = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "service": self._service,
            "message": record.getMessage(),
            "request_id": request_id.get(),
            "trace_id": trace_id.get(),
            "exception": record.exc_info and self.formatException(record.exc_info),
        }
        # A line may bring more, as `extra={"fields": ...}`.
        return json.dumps({name: value for name, value in fields.items() if value} | getattr(record, "fields", {}))


class _Logger(logging.Logger):
    def callHandlers(self, record: logging.LogRecord) -> None:
        """transformers, huggingface_hub and torch give their loggers handlers and formats of their own."""
        logging.Logger.callHandlers(logging.root if record.levelno >= logging.WARNING else self, record)


def _log_uncaught(error: BaseException | None) -> None:
    if not isinstance(error, SystemExit):
        logging.getLogger(__name__).critical("Failed unexpectedly", exc_info=error)


def configure(service: str, level: str, style: str) -> None:
    handler = logging.StreamHandler()
    if style == "json" or (style == "auto" and not sys.stderr.isatty()):
        handler.setFormatter(_JsonLines(service))
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
        sys.excepthook = lambda _, error, __: _log_uncaught(error)
        threading.excepthook = lambda failure: _log_uncaught(failure.exc_value)
    else:
        handler.setFormatter(logging.Formatter(f"%(asctime)s %(levelname)-7s {service:<7} %(message)s", "%H:%M:%S"))
    logging.basicConfig(handlers=[handler], force=True)
    logging.setLoggerClass(_Logger)
    logging.captureWarnings(True)
    for package in ("tercet", "tercet_gateway", "tercet_render", "tercet_worker"):
        logging.getLogger(package).setLevel(level.upper())
