"""Tells from a template's source how its model writes tool calls and reasoning. Empty means that it shows no sign."""

import re


def tool_parser(source: str) -> str:
    if "[TOOL_CALLS]" in source:
        return "mistral"
    if "<tool_call>" in source:
        if "<function=" in source:
            return "qwen3_coder"
        return "" if "<arg_key>" in source else "hermes"  # GLM has the same tags around another syntax
    if "<|python_start|>" in source or re.search(r"\[func_name1?\(|python list of function calls", source, re.I):
        return "pythonic"
    if "<|start_header_id|>" in source and re.search(r'"parameters\\?"', source):
        return "llama3_json"
    return ""


def reasoning_parser(source: str) -> str:
    if "[THINK]" in source:
        return "mistral"
    if "</think>" not in source and "<think>" not in source:
        return ""
    # R1's replies may begin inside the reasoning with no marker. Its successors have a switch, and can answer at once.
    is_r1 = "<\uff5cAssistant\uff5c>" in source and not re.search(r"\b(enable_)?thinking\b", source)
    return "deepseek_r1" if is_r1 else "qwen3"
