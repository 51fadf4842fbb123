"""Tools, and a template with which the small chat model calls them and reasons."""


def tool(name, **schema):
    return {"type": "function", "function": {"name": name, "description": name.replace("_", " "), "parameters": schema}}


QUESTION = "What is the capital of France? Answer in one short sentence."
ALARM = tool(
    "set_alarm", type="object", properties={"hour": {"type": "integer", "minimum": 0, "maximum": 23}}, required=["hour"]
)
WEATHER = tool("get_weather", type="object", properties={"city": {"type": "string"}}, required=["city"])
# The examples teach a small model the markup by heart.
TEMPLATE = """{% if tools %}<|im_start|>system
{{ tools | tojson }}<|im_end|>
{% endif %}{% if tools and messages[-1].role != 'tool' %}\
{% for _ in range(4) %}<|im_start|>user
Wake me.<|im_end|>
<|im_start|>assistant
<tool_call>
{"name": "{{ tools[0].function.name }}", "arguments": {"hour": 7}}
</tool_call>
<tool_call>
{"name": "get_weather", "arguments": {"city": "Oslo"}}
</tool_call><|im_end|>
{% endfor %}{% elif tools %}{% for degrees in (5, 12, 30) %}<|im_start|>user
Say: it is {{ degrees }} degrees.<|im_end|>
<|im_start|>assistant
{"degrees": {{ degrees }}}<|im_end|>
{% endfor %}{% endif %}{% for m in messages %}<|im_start|>{{ 'user' if m.role == 'tool' else m.role }}
{{ m.content }}<|im_end|>
{% endfor %}<|im_start|>assistant
{% if enable_thinking %}<think>
{% endif %}"""
