"""Agent frameworks, used as their own manuals show. test_pooling.py has LangChain's embeddings."""

import openai
import pydantic
import pytest
from langchain_openai import ChatOpenAI

import agents
from tests.support.models import CHAT_MODEL
from tests.support.tools import ALARM, QUESTION, WEATHER


class Capital(pydantic.BaseModel):
    city: str


class Weather(pydantic.BaseModel):
    degrees: int


@pytest.mark.parametrize(("streamed", "output_type"), [(False, None), (True, None), (False, Weather)])
async def test_an_agent_calls_its_tools_and_answers_from_them(parsing, streamed, output_type):
    called = []

    @agents.function_tool
    def set_alarm(hour: int) -> str:
        """Sets the alarm."""
        called.append(hour)
        return "The alarm is set."

    @agents.function_tool
    def get_weather(city: str) -> str:
        """Tells the weather."""
        called.append(city)
        return "Say: it is 23 degrees."

    async with openai.AsyncOpenAI(base_url=f"{parsing.url}/v1", api_key="unused", max_retries=0) as client:
        agent = agents.Agent(
            name="Butler",
            model=agents.OpenAIResponsesModel(CHAT_MODEL, client),
            model_settings=agents.ModelSettings(temperature=0, max_tokens=200),
            tools=[set_alarm, get_weather],
            output_type=output_type,
        )
        config = agents.RunConfig(tracing_disabled=True)
        if streamed:
            result = agents.Runner.run_streamed(agent, "Wake me.", run_config=config)
            names = [event.name async for event in result.stream_events() if event.type == "run_item_stream_event"]
            assert names == ["tool_called"] * 2 + ["tool_output"] * 2 + ["message_output_created"]
        else:
            result = await agents.Runner.run(agent, "Wake me.", run_config=config)
    assert set(called) == {7, "Oslo"}
    assert result.final_output == Weather(degrees=23) if output_type else "23" in result.final_output
    assert result.context_wrapper.usage.requests == 2


@pytest.fixture(params=["chat", "responses"])
def model(request, parsing):
    options = {"temperature": 0, "max_tokens": 80, "max_retries": 0, "use_responses_api": request.param == "responses"}
    return ChatOpenAI(model=CHAT_MODEL, base_url=f"{parsing.url}/v1", api_key="unused", **options)


def test_langchain_chats(parsing, model):
    expected, reply = parsing.chat(QUESTION, temperature=0), model.invoke(QUESTION)
    assert reply.text == expected["choices"][0]["message"]["content"]
    assert reply.usage_metadata["total_tokens"] == expected["usage"]["total_tokens"]
    assert "".join(chunk.text for chunk in model.stream(QUESTION)) == reply.text


@pytest.mark.parametrize("method", ["json_schema", "function_calling"])
def test_langchain_gets_structured_output(model, method):
    answer = model.with_structured_output(Capital, method=method).invoke("Give the capital of France as JSON.")
    assert isinstance(answer, Capital)
    assert answer.city in ("Paris", "Oslo")  # the template's examples of calls all name Oslo


def test_langchain_calls_tools(model):
    calls = model.bind_tools([ALARM, WEATHER]).invoke("Wake me.").tool_calls
    assert [(call["name"], call["args"]) for call in calls] == [
        ("set_alarm", {"hour": 7}),
        ("get_weather", {"city": "Oslo"}),
    ]
