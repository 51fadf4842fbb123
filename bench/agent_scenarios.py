"""What each agent is asked in agents.py, and what the scripted model replies.

A reply's cue is a text that only the step before it can have put in the prompt, so a result that is lost stops the run.
"""

import json
from pathlib import Path
from typing import NamedTuple

from agent_programs import Launch, claude_code, codex
from tercet.replies.reply import Call, Reply

CONTEXT = 32768
CODEX_MODEL = "gpt-5.5"
"""Codex gives a model whose name it knows other tools: a free-form `apply_patch`, and a search for the rest."""

FILE, BEFORE, AFTER = "greeting.txt", "Helo, world\n", "Hello, world\n"
DONE = "The greeting is mended."
_TASK = "Mend the spelling of the greeting."
_SUMMARY = "So far only numbers were printed."
_PATCH = f"*** Begin Patch\n*** Update File: {FILE}\n@@\n-{BEFORE}+{AFTER}*** End Patch\n"
_SED = f"sed -i s/Helo/Hello/ {FILE}"


class Scenario(NamedTuple):
    name: str
    launch: Launch
    script: dict[str, Reply]  # by cue


def _call(name: str, **arguments: object) -> Reply:
    return Reply(calls=(Call(name, json.dumps(arguments)),))


def _numbers(count: int, cue: str) -> str:
    """A command that prints five tokens for each, which is more than an agent's own estimate, and then the cue."""
    return f"seq 1000 {1000 + count}; echo {cue}"


def scripted(url: str, model: str, work: Path) -> list[Scenario]:
    def shell(command: str) -> Reply:
        return _call("exec_command", cmd=command)

    done, path = Reply(content=DONE), str(work / FILE)
    claude_edits = {
        "Helo": _call("Edit", file_path=path, old_string="Helo", new_string="Hello"),
        "has been updated": _call("Bash", command=f"cat {FILE}"),
        "Hello, world": done,
    }
    claude = {
        _TASK: _call("Bash", command="ls"),
        "logo.png": _call("ToolSearch", query="select:NotebookEdit", max_results=1),
        "edit_mode": _call("Read", file_path=str(work / "logo.png")),
        "An image was left out": _call("Read", file_path=path),
    }
    claude_overflows = {
        _TASK: _call("Bash", command=_numbers(2200, "part-one")),
        "part-one": _call("Bash", command=_numbers(2200, "part-two")),
        "Respond with TEXT ONLY": Reply(content=f"<summary>{_SUMMARY}</summary>"),
        "part-two": _call("Read", file_path=path),
    }
    codex_looks = {
        _TASK: shell("ls"),
        "logo.png": _call("view_image", path="logo.png"),
        "An image was left out": shell(f"cat {FILE}"),
    }
    codex_edits = {"Helo, world": shell(f"{_SED} && cat {FILE}"), "Hello, world": done}
    codex_patches = {"Helo, world": _call("apply_patch", input=_PATCH), "Success. Updated": done}
    codex_overflows = {
        _TASK: shell(_numbers(1950, "part-one")),
        "part-one": shell(_numbers(1950, "part-two")),
        "part-two": shell(_numbers(1950, "part-three")),
        "CONTEXT CHECKPOINT COMPACTION": Reply(content=_SUMMARY),
        _SUMMARY: shell(f"cat {FILE}"),
    }
    return [
        Scenario("Claude Code", claude_code(url, model, _TASK), claude | claude_edits),
        Scenario("Codex", codex(url, model, _TASK), codex_looks | codex_edits),
        Scenario("Codex, patching", codex(url, CODEX_MODEL, _TASK), codex_looks | codex_patches),
        Scenario(
            "Claude Code, overflowing",
            claude_code(url, model, _TASK, "--allowedTools", "Bash(seq *)"),
            claude_overflows | claude_edits,
        ),
        Scenario(
            "Codex, overflowing",
            codex(url, model, _TASK, model_auto_compact_token_limit=25000),
            codex_overflows | codex_edits,
        ),
    ]


def unscripted(url: str, model: str, work: Path) -> list[Scenario]:
    """On their default settings, and then with the options that make the prompt short."""
    task = f'In the file {work / FILE}, replace "Helo" with "Hello".'
    instructions = "You are a coding agent. Use the tools to do what the user asks."
    few_tools = "--bare", "--tools", "Read,Edit", "--system-prompt", instructions, "--max-turns", "4"
    features = ("multi_agent", "goals", "view_image", "model_catalog_lookup")
    settings: dict[str, object] = {f"features__{name}": False for name in features}
    settings |= {"include_permissions_instructions": False, "skills__include_instructions": False}
    return [
        Scenario("Claude Code", claude_code(url, model, task), {}),
        Scenario("Codex", codex(url, model, task), {}),
        Scenario("Claude Code, short", claude_code(url, model, task, *few_tools), {}),
        Scenario("Codex, short", codex(url, model, task, instructions, **settings), {}),
    ]
