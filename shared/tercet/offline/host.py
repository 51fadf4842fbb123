"""The process that runs `tercet serve` for one `LLM`, and ends with the script.

It reads the constructor's keywords as a line of JSON, and answers with one: where the server is, or why it is not.
"""

import asyncio
import json
import os
import secrets
import select
import signal
import sys
import tempfile
import threading
from pathlib import Path
from typing import Any, TextIO, cast

from tercet.cli import main, variables, vllm_flags
from tercet.cli.serve import main as serve
from tercet.offline.keywords import ARITIES, SERVER_ONLY
from tercet.runtime import lifecycle, logs
from tercet.runtime.errors import StartupError
from tercet.runtime.settings import MAX_STOP_STRINGS, ServeSettings

_DEFAULTS = {
    "log_level": "warning",
    "log_format": "text",
    "trust_request_chat_template": "true",
    "max_stop_strings": str(MAX_STOP_STRINGS),
    "max_body_bytes": "64M",
}
"""The only client is the operator."""
_PARENT_CHECK_S = 0.2


def run(script_pid: int) -> None:
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a job in the background inherits an ignored one
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # whatever a service prints goes to the log
    keywords = json.loads(sys.stdin.readline())
    threading.Thread(target=_follow_script, args=(script_pid,), daemon=True).start()
    main.allow_many_files()
    try:
        with tempfile.TemporaryDirectory(prefix="tercet-") as folder:
            _serve(_settings(keywords, Path(folder)), answers)
    except StartupError as error:
        print(json.dumps({"error": str(error)}), file=answers)
    except KeyboardInterrupt:
        pass


def _follow_script(pid: int) -> None:
    """The pipe alone would not do, since the script's forked children hold it open."""
    while os.getppid() == pid and not select.select([0], [], [], _PARENT_CHECK_S)[0]:
        pass
    lifecycle.exit_within(0)
    os.kill(os.getpid(), signal.SIGINT)


def _settings(keywords: dict[str, Any], folder: Path) -> ServeSettings:
    if refused := keywords.keys() & SERVER_ONLY:
        raise StartupError(f"{min(refused)} is for `tercet serve`; an LLM's server is private, and has one model.")
    _clean_environment()
    command_line = main.read(["serve", *(word for item in keywords.items() for word in _flag(*item))])
    settings = cast(ServeSettings, command_line.settings)
    logs.configure("llm", settings.log_level, settings.log_format)
    command_line.log_ignored()
    private = {"host": "127.0.0.1", "port": lifecycle.free_port(), "api_key": [secrets.token_urlsafe()]}
    private |= {"disable_playground": True, "shutdown_timeout": 0, "store_ttl": 0}
    if settings.enable_lora:  # vLLM's max_cpu_loras sizes a cache, and never refuses an adapter
        most = max(settings.max_cpu_loras, ServeSettings.model_fields["max_cpu_loras"].default)
        private |= {"lora_dir": folder, "allow_runtime_lora_updating": True, "max_cpu_loras": most}
    return settings.model_copy(update=private)


def _clean_environment() -> None:
    dropped = {*map(variables.variable_name, SERVER_ONLY), "VLLM_API_KEY", "VLLM_ALLOW_RUNTIME_LORA_UPDATING"}
    for name in [name for name in os.environ if name.upper() in dropped or name == lifecycle.SUPERVISED]:
        del os.environ[name]
    for name, value in _DEFAULTS.items():
        os.environ.setdefault(variables.variable_name(name), value)


def _flag(name: str, value: Any) -> list[str]:
    """So that a keyword is read by the same tables as the flag of its name."""
    flag, field = name.replace("_", "-"), variables.FIELDS.get(name)
    if ARITIES.get(name) == "switch":
        if value not in (True, False):
            raise StartupError(f"{name} must be True or False.")
        return [f"--{flag}" if value else f"--no-{flag}"]
    if isinstance(value, list) and not (field is None and vllm_flags.ARITIES.get(name) != "list"):
        return [f"--{flag}", *map(_text, value)] if value else []
    return [f"--{flag}={_text(value)}"]


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def _serve(settings: ServeSettings, answers: TextIO) -> None:
    async def announce() -> None:
        address = {"url": serve.local_url(settings), "api_key": settings.api_key[0]}
        shown = {"model", "tokenizer", "revision", "download_dir", "trust_remote_code", "lora_dir", "seed"}
        shown |= {"generation_config", "override_generation_config", "hf_overrides", "max_logprobs"}
        values = settings.model_dump(mode="json", include=shown | {"num_workers", "max_num_seqs"})
        print(json.dumps(address | {"settings": values}), file=answers)
        await asyncio.Event().wait()

    serve.run(settings, announce)


if __name__ == "__main__":
    run(int(sys.argv[1]))
