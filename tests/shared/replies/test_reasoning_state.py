import pytest

from tercet.model.vocabulary import Vocabulary
from tercet.replies.reasoning import state_after
from tercet.v1.render_pb2 import REASONING_ENDED, REASONING_OPEN, REASONING_POSSIBLE, GetVocabularyResponse
from tercet.v1.reply_format_pb2 import ReasoningFormat, ReplyFormat

TURN, THINK, THOUGHT = 256, 257, 258
VOCABULARY = Vocabulary(
    GetVocabularyResponse(
        token_bytes=[*(bytes([byte]) for byte in range(256)), b"<turn>", b"<think>", b"</think>"],
        added_token_ids=[TURN, THINK, THOUGHT],
    )
)
FORMATS = {
    "qwen3": ReasoningFormat(opening="<think>", closing="</think>"),
    "deepseek_r1": ReasoningFormat(opening="<think>", closing="</think>", always=True),
    "mistral": ReasoningFormat(opening="[THINK]", closing="[/THINK]"),
    "": None,
}


@pytest.mark.parametrize(
    ("prompt", "name", "continues", "state"),
    [
        ([TURN, *b"assistant"], "qwen3", False, REASONING_POSSIBLE),
        ([TURN, THINK, 10], "qwen3", False, REASONING_OPEN),
        ([TURN, THINK, 10, THOUGHT, 10], "qwen3", False, REASONING_ENDED),
        ([THINK, *b"earlier", TURN], "qwen3", False, REASONING_POSSIBLE),
        ([*b"User: what is <think>? Assistant:"], "qwen3", False, REASONING_POSSIBLE),
        ([TURN], "deepseek_r1", False, REASONING_OPEN),
        ([TURN, *b"The answer is"], "deepseek_r1", True, REASONING_ENDED),
        ([TURN, THINK, *b"Let me"], "deepseek_r1", True, REASONING_OPEN),
        ([TURN, *b"[THINK]"], "mistral", False, REASONING_OPEN),  # this vocabulary can only spell it
        ([TURN, THINK], "", False, REASONING_ENDED),
    ],
)
def test_where_a_prompt_leaves_the_model(prompt, name, continues, state):
    assert state_after(prompt, ReplyFormat(reasoning=FORMATS[name]), VOCABULARY, continues=continues) == state
