"""Claude Code and Codex, as `scripts/install-tools` leaves them, run with nothing of the user's.

Each run has a new home folder, an environment of a few variables and a made-up key. Run them only through agents.py,
which first leaves the network.
"""

import json
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

_PACKAGES = Path(__file__).parent.parent / ".tools/packages/agents/node_modules"
_PATH = "/usr/local/bin:/usr/bin:/bin"


@dataclass(frozen=True)
class Launch:
    command: list[str]
    environment: dict[str, str]
    files: dict[str, str] = field(default_factory=dict)  # in its home

    def run(self, home: Path, work: Path, timeout_s: float) -> tuple[int | None, str]:
        """Its exit status, or None if its time ran out, and all that it printed."""
        for name, text in self.files.items():
            (home / name).parent.mkdir(parents=True, exist_ok=True)
            (home / name).write_text(text)
        environment = {"HOME": str(home), "PATH": _PATH} | self.environment
        with (home / "output").open("w") as output:
            try:
                status = subprocess.call(
                    self.command,
                    cwd=work,
                    env=environment,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    timeout=timeout_s,
                )
            except subprocess.TimeoutExpired:
                status = None
        return status, (home / "output").read_text()


def _program(pattern: str) -> str:
    return str(next(_PACKAGES.glob(pattern), None) or sys.exit(f"No {pattern} is in {_PACKAGES}; run `make tools`."))


def claude_code(url: str, model: str, task: str, *options: str, **variables: str) -> Launch:
    command = [_program("@anthropic-ai/claude-code-*/claude"), "--print", task, "--model", model]
    permissions = ["--permission-mode", "acceptEdits"]  # and the commands that only read
    quiet = "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "DISABLE_TELEMETRY", "DISABLE_AUTOUPDATER"
    server = {"ANTHROPIC_BASE_URL": url, "ANTHROPIC_API_KEY": "made-up"}
    return Launch([*command, *permissions, *options], server | dict.fromkeys(quiet, "1") | variables)


def codex(url: str, model: str, task: str, instructions: str = "", **settings: object) -> Launch:
    """In a setting's name, two underscores stand for a dot."""
    settings |= {
        "model": model,
        "model_provider": "tercet",
        "model_providers.tercet.name": "Tercet",
        "model_providers.tercet.base_url": f"{url}/v1",
        "model_providers.tercet.env_key": "TERCET_API_KEY",
        **dict.fromkeys(("check_for_update_on_startup", "analytics.enabled", "feedback.enabled"), False),
        **({"model_instructions_file": "instructions.md"} if instructions else {}),
    }
    config = "".join(f"{name.replace('__', '.')} = {json.dumps(value)}\n" for name, value in settings.items())
    command = [_program("@openai/codex-*/vendor/*/bin/codex"), "exec", "--skip-git-repo-check"]
    files = {".codex/config.toml": config, ".codex/instructions.md": instructions}
    return Launch([*command, "--sandbox", "workspace-write", task], {"TERCET_API_KEY": "made-up"}, files)
