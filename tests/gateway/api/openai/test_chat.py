"""The bodies that list the shared options themselves must agree with `SamplingParams` on them."""

from tercet_gateway.api.openai.chat import ChatRequest
from tercet_gateway.api.openai.transcript import ChatExtras
from tercet_gateway.protocol.sampling_params import SamplingParams


def described(model, names):
    properties = model.model_json_schema()["properties"]
    return {name: (properties[name], model.model_fields[name].rebuild_annotation()) for name in names}


def test_a_chat_request_has_every_sampling_option_in_its_own_class():
    names = SamplingParams.model_fields
    assert described(ChatRequest, names) == described(SamplingParams, names)
    assert ChatRequest.model_fields.keys() == ChatRequest.__annotations__.keys()


def test_the_extras_of_other_dialects_are_chats_own():
    assert described(ChatExtras, ChatExtras.model_fields) == described(ChatRequest, ChatExtras.model_fields)
