"""Conversations, and ways of rendering them, that the formats' tests share."""

from tercet.model.fetch import fetch_model
from tercet.runtime.settings import RenderSettings
from tercet.v1.render_pb2 import PromptLimits
from tercet_render.formats import factory
from tercet_render.formats.jinja import JinjaFormat
from tercet_render.messages import Chat

LIMITS = PromptLimits(context_len=100_000)
EMBEDS = {"type": "prompt_embeds", "first_row": 2, "num_rows": 3}
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Today's <sky>", "parameters": SCHEMA}}]
TOOL_TEMPLATE = """\
{% if tools %}
<|im_start|>system
Write calls between <tool_call> and </tool_call>.
{% for tool in tools %}{{ tool | tojson }}
{% endfor %}<|im_end|>
{% endif %}
{% for document in documents or [] %}{{ document }}{% endfor %}{{ note | tojson(ensure_ascii=True) if note }}
{% for m in messages %}
<|im_start|>{{ m.role }}{{ ' ' + m.name if m.name }}
{{ m.content.split('</think>')[-1] | trim if m.role == 'assistant' else m.content }}
    {%- for call in m.tool_calls %}
<tool_call>{{ call.function.name }} {{ call.function.arguments | tojson }}</tool_call>
    {%- endfor %}<|im_end|>
{% endfor %}
{% if add_generation_prompt %}<|im_start|>assistant
{% if enable_thinking is false %}<think></think>{% endif %}
{% endif %}"""


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def parts(*texts):
    return [{"type": "text", "text": text} if isinstance(text, str) else text for text in texts]


def call(call_id, arguments, name="weather"):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def result(call_id, content):
    return {"role": "tool", "tool_call_id": call_id, "content": content}


TOOL_LOOP = [
    {"role": "system", "content": "Be brief."},
    user("Is 1 < 2?"),
    assistant("Yes.", reasoning="Easy."),
    user("Weather in Tromsø and Rome?"),
    assistant(
        None,
        reasoning="Look it up.",
        tool_calls=[call("call-abcdefgh1", '{"city": "Tromsø"}'), call("call-abcdefgh2", '{"city": "Rome"}')],
    ),
    result("call-abcdefgh1", "Snow"),
    result("call-abcdefgh2", "Sun"),
]


def everywhere(text, name="weather"):
    """A chat with the text in each place that a caller fills."""
    schema = {"type": "object", "properties": {text: {"type": "string", "description": text}}}
    messages = [
        {"role": "system", "content": text},
        user(text) | {"name": text},
        assistant(None, tool_calls=[call("abcdefgh1", {text: [text]}, name)]),
        result("abcdefgh1", text),
    ]
    return messages, [{"type": "function", "function": {"name": name, "description": text, "parameters": schema}}]


def load(folder, **flags):
    settings = RenderSettings(model=str(folder), **flags)
    return factory.load(fetch_model(settings, weights=False), settings)


def jinja(tokenizer, template=None, **flags):
    return JinjaFormat(tokenizer, RenderSettings(model="m", chat_template=template, **flags))


def ids(chat_format, messages, **options):
    return chat_format.encode(Chat(messages, **options), LIMITS).token_ids
