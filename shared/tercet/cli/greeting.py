"""What `tercet serve` prints once it is ready: where it is, and commands to try."""

import json
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

from tercet.cli.terminal.client import DEFAULT_URL
from tercet.model.config import ModelConfig
from tercet.runtime.settings import ServeSettings

_QUESTION = "Why is the sky blue?"


def greeting(url: str, each: Sequence[ServeSettings], files: Sequence[ModelConfig], elapsed_s: float) -> str:
    settings, names = each[0], ", ".join(one.names[0] for one in each)
    guarded = bool(settings.api_key or settings.tenants_file)
    chat = {"messages": [{"role": "user", "content": _QUESTION}], "temperature": 0, "max_tokens": 100}
    route, body = ("/pooling", {"input": _QUESTION}) if files[0].pooling else ("/v1/chat/completions", chat)
    headers = "-H 'Content-Type: application/json'" + (' -H "Authorization: Bearer $API_KEY"' if guarded else "")
    commands = [f"curl {url}{route} {headers} -d {shlex.quote(json.dumps(body))}"]
    if not all(own.pooling for own in files):
        words = [*_program(), "chat", *(() if url == DEFAULT_URL else ("--url", url))]
        commands.append(shlex.join(words) + (' --api-key "$API_KEY"' if guarded else ""))
    playground = "" if settings.disable_playground else f"The playground is at {url}/\n"
    return (
        f"\nTercet is serving {names} at {url}/v1 (ready in {elapsed_s:.1f} s). Try:\n\n"
        + "".join(f"  {command}\n\n" for command in commands)
        + f"{playground}Ctrl-C stops it.\n"
    )


def _program() -> list[str]:
    """By its whole path, since another terminal is unlikely to have this environment on its PATH."""
    script = Path(sys.argv[0])
    return [str(script.absolute())] if script.name == "tercet" else [sys.executable, "-m", "tercet"]
