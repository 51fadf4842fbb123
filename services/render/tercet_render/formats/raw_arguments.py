"""Shows an earlier call's arguments as they were written, where they are not a JSON object.

Templates expect an object, and would quote a string, drop it or fail on it. So they are given an object with one
placeholder, which is replaced in their output.
"""

import re

from tercet_render.messages import Message

_KEY = "arguments"


def hide(turns: list[Message], delimiter: str) -> tuple[list[Message], list[str]]:
    """Normalized messages with placeholders, and the texts that those stand for."""
    texts: list[str] = []

    def hidden(call: Message) -> Message:
        if not isinstance(arguments := call["function"]["arguments"], str):
            return call
        texts.append(arguments)
        return call | {"function": call["function"] | {"arguments": {_KEY: f"{delimiter}{len(texts) - 1}{delimiter}"}}}

    calling = (
        turn | {"tool_calls": list(map(hidden, turn["tool_calls"]))} if "tool_calls" in turn else turn for turn in turns
    )
    return list(calling), texts


def restore(prompt: str, texts: list[str], delimiter: str) -> str:
    """The text takes the place of the whole object where that was written as JSON, and otherwise of its value."""
    if not texts:
        return prompt
    by_number, placeholder = {str(number): text for number, text in enumerate(texts)}, f"{delimiter}([0-9]+){delimiter}"
    pattern = rf"""\{{\s*["']{_KEY}["']\s*:\s*["']{placeholder}["']\s*\}}|{placeholder}"""
    return re.sub(pattern, lambda match: by_number.get(match[1] or match[2], ""), prompt)
