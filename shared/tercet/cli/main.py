"""The `tercet` command. It imports only what the chosen command needs.

So a gateway needs none of a worker's libraries, and a client does not wait for pydantic.
"""

import argparse
import contextlib
import importlib
import io
import os
import re
import resource
import signal
import sys
from collections.abc import Collection
from typing import TYPE_CHECKING, NamedTuple

from tercet import __version__
from tercet.runtime.errors import StartupError

if TYPE_CHECKING:
    from tercet.cli.flags import CommandLine
    from tercet.runtime.settings import ServiceSettings


class _Service(NamedTuple):
    module: str  # has `run(settings)`
    settings: str  # a class in `tercet.runtime.settings`
    help: str
    positional: str = " MODEL"


class _Client(NamedTuple):
    module: str  # has `run(arguments)`, which parses them and returns the exit status
    help: str


_SERVICES = {
    "serve": _Service(
        "tercet.cli.serve.main", "ServeSettings", "Serve models: start and supervise all three services", " MODEL..."
    ),
    "gateway": _Service("tercet_gateway.main", "GatewaySettings", "Run the HTTP gateway alone", ""),
    "render": _Service("tercet_render.main", "RenderServerSettings", "Run a model's chat template and tokenizer alone"),
    "worker": _Service("tercet_worker.main", "WorkerServerSettings", "Run a model's engine alone"),
}
_CLIENTS = {
    "chat": _Client("tercet.cli.chat", "Chat with a model that is being served"),
    "status": _Client("tercet.cli.status", "Show a gateway's models and workers"),
    "models": _Client("tercet.cli.models", "Add, replace or remove a running server's models, or weigh their versions"),
    "check": _Client("tercet_gateway.check", "Check a tenants file, a fleet file or a config before it is deployed"),
    "bench": _Client("tercet.cli.bench.main", "Measure any OpenAI server"),
    "eval": _Client("tercet.cli.eval.main", "Score a model's decisions on a file of labelled examples"),
    "run-batch": _Client("tercet.cli.batch.main", "Run a file of requests in OpenAI's batch format"),
}


def main() -> None:
    allow_many_files()
    arguments = sys.argv[1:]
    try:
        if arguments and arguments[0] in _CLIENTS:
            sys.exit(_run_client(arguments[0], arguments[1:]))
        _run_service(arguments)
    except StartupError as error:
        sys.exit(f"tercet: {error}")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)


def allow_many_files() -> None:
    """Every stream is an open file, and the usual soft limit is 1,024."""
    with contextlib.suppress(ValueError, OSError):  # macOS refuses "unlimited"
        _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))


def parse(arguments: list[str]) -> tuple[str, "ServiceSettings"]:
    """A service's name and settings."""
    command_line = read(arguments)
    return command_line.command, command_line.settings


def read(arguments: list[str], skipped_lines: Collection[int] = ()) -> "CommandLine":
    """The flags that begin on those lines of --config are left out."""
    from tercet.cli import flags
    from tercet.runtime import settings

    parser = argparse.ArgumentParser(prog="tercet", description="An LLM inference server that speaks vLLM's API.")
    parser.add_argument("--version", action="version", version=__version__)
    subparsers = parser.add_subparsers(dest="command", required=True)
    for name, service in _SERVICES.items():
        subparser = subparsers.add_parser(
            name,
            help=service.help,
            description=f"{service.help}. Every flag is also a variable: --log-level is TERCET_LOG_LEVEL.",
            usage=f"tercet {name}{service.positional} [flags]",
            epilog="The other flags of `vllm serve` are honoured, taken with no effect, or refused by name.",
            allow_abbrev=False,
        )
        if arguments[:1] == [name]:
            flags.add_flags(subparser, getattr(settings, service.settings))
    for name, client in _CLIENTS.items():
        subparsers.add_parser(name, help=client.help)  # only for the list of commands
    if not arguments or (name := arguments[0]) not in _SERVICES:
        parser.parse_args(arguments)  # shows help, the version or an error, and exits
        parser.error("the command must come first")
    return flags.read(parser, _with_dashes(arguments), getattr(settings, _SERVICES[name].settings), skipped_lines)


def _with_dashes(arguments: list[str]) -> list[str]:
    """vLLM takes `--max_model_len` for `--max-model-len`."""
    return [re.sub(r"^--[\w-]+(?==|$)", lambda flag: flag[0].replace("_", "-"), argument) for argument in arguments]


def _run_service(arguments: list[str]) -> None:
    from tercet.runtime import lifecycle, logs

    with lifecycle.importing():
        command_line = read(arguments)
    name, settings = command_line.command, command_line.settings
    require_auth(name, settings)
    logs.configure(name, settings.log_level, settings.log_format)
    command_line.log_ignored()
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # what matters of it reaches our own log
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")  # or numpy's import sets a thread spinning on every core
    lifecycle.follow_supervisor()
    with lifecycle.importing():
        service = importlib.import_module(_SERVICES[name].module)
    try:
        service.run(settings)
    except StartupError as error:
        if name in ("render", "worker"):  # several may share one log
            raise StartupError(f"{name} of {dict(settings)['model']}: {error}") from None
        raise
    finally:
        lifecycle.exit_within(0)


def require_auth(name: str, settings: "ServiceSettings") -> None:
    from tercet.runtime import lifecycle

    if name in ("render", "worker"):
        credentials, advice = ["grpc_token"], "set --grpc-token or TERCET_GRPC_TOKEN, here and on the gateway"
    else:
        credentials, advice = ["api_key", "tenants_file"], "set --api-key, TERCET_API_KEY or --tenants-file"
    protected = settings.allow_unauthenticated or any(getattr(settings, field) for field in credentials)
    if not protected and not lifecycle.is_loopback(settings.host):
        raise StartupError(
            f"On --host {settings.host}, anyone on the network could use it; {advice}. "
            "If that is meant, set --allow-unauthenticated."
        )


def _run_client(name: str, arguments: list[str]) -> int:
    _tolerate_any_streams()
    try:
        status: int = importlib.import_module(_CLIENTS[name].module).run(_with_dashes(arguments))
    except ModuleNotFoundError as error:
        raise StartupError(f"{name} needs {error.name}, which the images leave out; use a full install.") from None
    except OSError as error:
        # Python flushes standard output as it exits, and would fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if isinstance(error, BrokenPipeError):  # its reader, such as `head`, has had enough
            return 128 + signal.SIGPIPE
        raise StartupError(f"{name} failed ({error}).") from None
    return status


def _tolerate_any_streams() -> None:
    """The standard streams may be closed, or have an encoding that does not fit the text."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if (stream := getattr(sys, name)) is None:
            setattr(sys, name, open(os.devnull, mode, errors="replace"))  # noqa: SIM115
        elif isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")
