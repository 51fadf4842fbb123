"""Which histories each chat template in a folder refuses or loses some of, in transformers and in Tercet."""

import argparse
import contextlib
import json
import sys
from collections import Counter
from pathlib import Path
from typing import Any

from tercet.model.fetch import fetch_model
from tercet.runtime.errors import RequestError, StartupError
from tercet.runtime.settings import RenderSettings
from tercet.v1.render_pb2 import TOOL_CHOICE_AUTO, TOOL_CHOICE_NONE, PromptLimits
from tercet_render.formats.jinja import JinjaFormat
from tercet_render.messages import Chat
from tercet_render.tokenizers.hf import HfTokenizer

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.render.histories import AGENT, ASK, HISTORIES, READ, lost_words

_LIMITS = PromptLimits(context_len=1 << 20)
_Messages = list[dict[str, Any]]


def ours(tokenizer: HfTokenizer, chat_format: JinjaFormat, messages: _Messages, tools: _Messages) -> str:
    chat = Chat(messages, tools, TOOL_CHOICE_AUTO if tools else TOOL_CHOICE_NONE)
    return str(tokenizer.hf.decode(chat_format.encode(chat, _LIMITS).token_ids))


def theirs(tokenizer: HfTokenizer, template: str, messages: _Messages, tools: _Messages) -> str | None:
    """With arguments as objects and no null content, as transformers asks. None if it refuses."""
    messages = json.loads(json.dumps(messages))
    for message in messages:
        message["content"] = message["content"] or ""
        message |= (
            dict.fromkeys(("reasoning_content", "thinking"), message["reasoning"]) if "reasoning" in message else {}
        )
        for function in (call["function"] for call in message.get("tool_calls", ())):
            with contextlib.suppress(ValueError):
                function["arguments"] = json.loads(function["arguments"] or "{}")
    options = {"chat_template": template, "add_generation_prompt": True, "tokenize": False}
    try:
        return str(tokenizer.hf.apply_chat_template(messages, tools or None, **options))
    except Exception:  # a template may raise anything
        return None


def keeps_prefix(tokenizer: HfTokenizer, chat_format: JinjaFormat) -> bool:
    """Whether each request of an agent's loop starts with all of the one before, up to the end of its last text."""
    ends = [end for end, turn in enumerate(AGENT) if turn["role"] == "assistant"] + [len(AGENT)]
    prompts = [ours(tokenizer, chat_format, AGENT[:end], READ) for end in ends]
    for end, prompt, later in zip(ends, prompts, prompts[1:], strict=False):
        if not later.startswith(prompt[: prompt.rfind(AGENT[end - 1]["content"])]):
            return False
    return True


def measure(tokenizer: HfTokenizer, path: Path, verbose: bool) -> Counter[str]:
    chat_format, counts = JinjaFormat(tokenizer, RenderSettings(model="m", chat_template=str(path))), Counter[str]()
    ours(tokenizer, chat_format, [ASK], [])
    for name, (messages, tools) in HISTORIES.items():
        given = theirs(tokenizer, path.read_text(), messages, tools)
        before = "refused" if given is None else "lossy" if lost_words(given, messages, tools) else "whole"
        try:
            prompt = ours(tokenizer, chat_format, messages, tools)
            after, detail = ("lossy" if (lost := lost_words(prompt, messages, tools)) else "whole"), ", ".join(lost)
        except RequestError as error:
            prompt, after, detail = "", "refused", error.message
        counts.update([f"transformers {before}", f"Tercet {after}"])
        counts["the same prompt"] += before == "whole" and prompt == given
        if after != "whole" or (verbose and before == "whole" and prompt != given):
            print(f"{path.stem}: {name}: {'changed' if after == 'whole' else f'{after}: {detail}'}")
    counts["templates"] = 1
    if not counts["Tercet refused"]:
        counts["templates that keep an agent's prefix"] = kept = keeps_prefix(tokenizer, chat_format)
        if not kept:
            print(f"{path.stem}: an agent's prefix changes")
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="whose tokenizer is used")
    parser.add_argument("folder", type=Path, help="of .jinja files")
    parser.add_argument("--glob", default="*.jinja")
    parser.add_argument("--verbose", action="store_true", help="also list prompts that were whole, and are changed")
    arguments = parser.parse_args()
    tokenizer = HfTokenizer(fetch_model(RenderSettings(model=arguments.model), weights=False).tokenizer_folder)
    totals = Counter[str]()
    for path in sorted(arguments.folder.glob(arguments.glob)):
        try:
            totals += measure(tokenizer, path, arguments.verbose)
        except (StartupError, RequestError) as error:
            print(f"{path.stem}: left out, as it takes no plain question: {str(error).removeprefix(str(path))[:100]}")
    print(f"\n{len(HISTORIES)} histories")
    for name, count in sorted(totals.items()):
        print(f"{name}: {count}")


if __name__ == "__main__":
    main()
