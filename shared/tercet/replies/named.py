"""Formats that are written by hand: for models whose prompts are not templates, for templates that do not show what
their model writes, and for vLLM's parser names. A name that is not here stands for whatever the template shows."""

from collections.abc import Mapping
from typing import Any

from tercet.v1 import reply_format_pb2 as pb
from tercet.v1.reply_format_pb2 import CallFormat, Delimiters, ReasoningFormat, ReplyFormat, TaggedArguments


def json_objects(opening: str, closing: str = "", *, key: str = "arguments", separator: str = "\n") -> CallFormat:
    """Each call is an object of its name and arguments, between two markers."""
    envelope = f'{{"name": "{{name}}", "{key}": '
    return _json(opening + envelope, "}" + closing, separator=separator)


def json_list(opening: str, closing: str = "", *, key: str = "arguments") -> CallFormat:
    """One list of such objects, between two markers."""
    calls = json_objects("", key=key, separator=", ")
    calls.section_opening, calls.section_closing = opening + "[", "]" + closing
    return calls


def _json(opening: str, closing: str = "", **fields: Any) -> CallFormat:
    return CallFormat(opening=opening, closing=closing, syntax=pb.ARGUMENT_SYNTAX_JSON, **fields)


def _python(opening: str, closing: str, separator: str = ", ") -> CallFormat:
    section = {"section_opening": opening, "section_closing": closing, "separator": separator}
    return CallFormat(opening="{name}", syntax=pb.ARGUMENT_SYNTAX_PYTHON, **section)  # type: ignore[arg-type]


def _bare_keys(opening: str, closing: str, quote: str) -> CallFormat:
    syntax = pb.ARGUMENT_SYNTAX_BARE_KEYS
    return CallFormat(opening=opening + "call:{name}", closing=closing, syntax=syntax, string_delimiter=quote)


def _tagged(opening: str, closing: str, tags: TaggedArguments, **fields: Any) -> CallFormat:
    syntax = pb.ARGUMENT_SYNTAX_TAGGED
    return CallFormat(opening=opening, closing=closing, separator="\n", syntax=syntax, tagged=tags, **fields)


def _functions(tag: str, gap: str) -> CallFormat:
    tags = TaggedArguments(opening="<parameter={key}>" + gap, closing=gap + "</parameter>\n")
    return _tagged(f"<{tag}>\n<function={{name}}>\n", f"</function>\n</{tag}>", tags)


def _invokes(section: str, prefix: str = "", *, typed: bool = False) -> CallFormat:
    attribute = ' string="{type}"' if typed else ""
    tags = TaggedArguments(opening=f'<{prefix}parameter name="{{key}}"{attribute}>', closing=f"</{prefix}parameter>\n")
    if typed:
        tags.type_names.update(dict.fromkeys(("number", "boolean", "null", "array", "object"), "false"), string="true")
    around = {"section_opening": f"<{prefix}{section}>\n", "section_closing": f"\n</{prefix}{section}>"}
    return _tagged(f'<{prefix}invoke name="{{name}}">\n', f"</{prefix}invoke>", tags, **around)


def _deepseek(head: str, tail: str, separator: str) -> CallFormat:
    def token(name: str) -> str:
        return "<\uff5c" + name.replace(" ", "\u2581") + "\uff5c>"

    opening = token("tool call begin") + head.replace("|", token("tool sep"))
    around = {"section_opening": token("tool calls begin"), "section_closing": token("tool calls end")}
    return _json(opening, tail + token("tool call end"), separator=separator, **around)


def _calls(*spellings: CallFormat) -> ReplyFormat:
    return ReplyFormat(calls=spellings)


def _reasoning(opening: str, closing: str, *, always: bool = False, answer: str = "") -> ReplyFormat:
    content = Delimiters(opening=f"<{answer}>\n", closing=f"\n</{answer}>") if answer else None
    return ReplyFormat(reasoning=ReasoningFormat(opening=opening, closing=closing, always=always), content=content)


_HERMES = json_objects("<tool_call>\n", "\n</tool_call>")

BUILT_IN = ReplyFormat(calls=[_HERMES], built_in=True)
"""For a model that was taught no calls."""

_NEXT_MESSAGE = "<|end|><|start|>assistant"
HARMONY = ReplyFormat(
    reasoning=ReasoningFormat(opening="<|channel|>analysis<|message|>", closing=_NEXT_MESSAGE),
    content=Delimiters(opening="<|channel|>final<|message|>"),
    preamble=Delimiters(opening="<|channel|>commentary<|message|>", closing=_NEXT_MESSAGE),
    calls=[
        _json(header, separator=_NEXT_MESSAGE)
        for header in (
            "<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>",
            " to=functions.{name}<|channel|>commentary json<|message|>",
            "<|channel|>analysis to=functions.{name}<|message|>",
        )
    ],
)

_MISTRAL_LIST = json_list("[TOOL_CALLS]")
_MISTRAL_WITH_ID = _json("[TOOL_CALLS]{name}[CALL_ID]{id}[ARGS]")
_MISTRAL_NAMED = _json("[TOOL_CALLS]{name}[ARGS]")
_MISTRAL = _calls(_MISTRAL_LIST, _MISTRAL_NAMED, _MISTRAL_WITH_ID, _json("[TOOL_CALLS]{name}"))
_MISTRAL_THINKING = _reasoning("[THINK]", "[/THINK]")


def mistral(version: int, *, thinks: bool) -> ReplyFormat:
    """For that version of mistral-common's tokenizers."""
    own = _MISTRAL_LIST if version < 11 else _MISTRAL_WITH_ID if version == 11 else _MISTRAL_NAMED
    calls = [own, *(other for other in _MISTRAL.calls if other != own)]
    return ReplyFormat(reasoning=_MISTRAL_THINKING.reasoning if thinks else None, calls=calls)


_LLAMA = json_objects("", key="parameters", separator="; ")
_LLAMA_TAGGED = CallFormat(section_opening="<|python_tag|>")
_LLAMA_TAGGED.MergeFrom(_LLAMA)
_KEYS_AND_VALUES = TaggedArguments(opening="<arg_key>{key}</arg_key>\n<arg_value>", closing="</arg_value>\n")
_DSML = "\uff5cDSML\uff5c"


def _by_name(formats: Mapping[str, ReplyFormat]) -> dict[str, ReplyFormat]:
    return {name: reply_format for names, reply_format in formats.items() for name in names.split()}


TOOL_PARSERS = _by_name(
    {
        "hermes qwen3_json granite4 ernie45": _calls(_HERMES),
        "longcat": _calls(json_objects("<longcat_tool_call>\n", "\n</longcat_tool_call>")),
        "internlm": _calls(json_objects("<|action_start|><|plugin|>\n", "<|action_end|>", key="parameters")),
        "llama3_json llama4_json": _calls(_LLAMA, _LLAMA_TAGGED),
        "mistral": _MISTRAL,
        "openai": HARMONY,
        # Granite 3.1 is told to write the token, and spells the other.
        "granite": _calls(json_list("<|tool_call|>"), json_list("<tool_call>")),
        "granite-20b-fc": _calls(json_objects("<function_call> ")),
        "jamba hunyuan_a13b": _calls(json_list("<tool_calls>", "</tool_calls>")),
        "phi4_mini_json": _calls(json_list("functools"), json_list("<|tool_call|>", "<|/tool_call|>")),
        "xlam": _calls(json_list(""), json_list("```json\n", "\n```"), json_list("<tool_call>", "</tool_call>")),
        "pythonic llama4_pythonic": _calls(_python("[", "]"), _python("<|python_start|>[", "]<|python_end|>")),
        "lfm2": _calls(_python("<|tool_call_start|>[", "]<|tool_call_end|>")),
        "olmo3": _calls(_python("<function_calls>", "</function_calls>", "\n")),
        "gemma4": _calls(_bare_keys("<|tool_call>", "<tool_call|>", '<|"|>')),
        "functiongemma": _calls(_bare_keys("<start_function_call>", "<end_function_call>", "<escape>")),
        "qwen3_coder qwen3_xml step3p5": _calls(_functions("tool_call", "\n")),
        "seed_oss": _calls(_functions("seed:tool_call", "")),
        "glm45 glm47 ling3 poolside_v1": _calls(_tagged("<tool_call>{name}\n", "</tool_call>", _KEYS_AND_VALUES)),
        "deepseek_v3": _calls(_deepseek("function|{name}\n```json\n", "\n```", "\n")),
        "deepseek_v31": _calls(_deepseek("{name}|", "", "")),
        "deepseek_v32": _calls(_invokes("function_calls", _DSML, typed=True)),
        "deepseek_v4": _calls(_invokes("tool_calls", _DSML, typed=True)),
        "deepseek_v41": _calls(_invokes("calls", _DSML + " ", typed=True)),
    }
)

REASONING_PARSERS = _by_name(
    {
        "qwen3 deepseek_v3 deepseek_v4 deepseek_v41 glm45 glm47 granite_thinking_parser holo2 kimi_k2 ling3 mimo "
        "minicpmv minimax_m2 minimax_m2_append_think nemotron_v3 olmo3 poolside_v1 step3 step3p5": _reasoning(
            "<think>", "</think>"
        ),
        "deepseek_r1": _reasoning("<think>", "</think>", always=True),
        "ernie45": _reasoning("<think>", "</think>", answer="response"),
        "hunyuan_a13b": _reasoning("<think>", "</think>", answer="answer"),
        "granite": _reasoning("Here is my thought process:", "Here is my response:"),
        "gemma4": _reasoning("<|channel>thought\n", "<channel|>"),
        "mistral": _MISTRAL_THINKING,
        "openai_gptoss": HARMONY,
    }
)
