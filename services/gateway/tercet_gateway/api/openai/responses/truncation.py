"""`truncation: "auto"`: drop a conversation's oldest turns, whole, until the rest leaves room for a reply."""

from dataclasses import replace

from tercet.runtime.errors import PromptTooLong
from tercet_gateway.protocol.request import Conversation, GenerationRequest
from tercet_gateway.serving.planning import Planner


async def fit(planner: Planner, request: GenerationRequest) -> GenerationRequest:
    """The opening instructions and the user's last turn always stay, so the result may still be too long."""
    [conversation] = request.prompts
    assert isinstance(conversation, Conversation)
    messages = conversation.messages
    pinned = messages[:1] if messages[0]["role"] in ("system", "developer") else []
    starts = sorted(
        {len(pinned), *(position for position, message in enumerate(messages) if message["role"] == "user")}
    )

    def since(number: int) -> GenerationRequest:
        return replace(request, prompts=[replace(conversation, messages=pinned + messages[starts[number] :])])

    low, high = 0, len(starts) - 1
    while low < high:
        middle = (low + high) // 2 if low else 0  # most conversations fit as they are
        if await _leaves_room(planner, since(middle)):
            high = middle
        else:
            low = middle + 1
    return since(low)


async def _leaves_room(planner: Planner, request: GenerationRequest) -> bool:
    try:
        plan = await planner.render(request)
    except PromptTooLong:
        return False
    context_len = plan.model.context_len
    room = min(request.max_tokens.value, context_len // 2) if request.max_tokens else context_len // 8
    return plan.prompt_tokens + room <= context_len
