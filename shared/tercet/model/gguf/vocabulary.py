"""A GGUF file's tokens and their roles, and the generation_config.json that it stands for."""

from array import array
from typing import Any

from gguf import TokenType

from tercet.model.gguf.file import GgufFile

PREFIX = "tokenizer.ggml."
_SENTENCEPIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}
_END_TOKENS = {
    *("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<|end|>"),
    *("<end_of_turn>", "<eos>", "<end_of_utterance>", "<EOT>", "<\uff5cend▁of▁sentence\uff5c>"),
    *("<|return|>", "<|call|>", "<turn|>", "<|tool_response>", "[EOT]", "[EOS]", "[e~["),
}
"""A file names one end token where the model may have several, so llama.cpp knows the others by their text."""
_GEMMA4_CONTROLS = {"<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<tool_response|>", '<|"|>'}
"""Special in its own tokenizer. The converter makes them user-defined, so that llama.cpp prints them."""
_SAMPLING = "general.sampling."
_SAMPLING_KEYS: dict[str, tuple[str, type]] = {
    "temp": ("temperature", float),
    "top_k": ("top_k", int),
    "top_p": ("top_p", float),
    "min_p": ("min_p", float),
    "penalty_repeat": ("repetition_penalty", float),
}


class Vocabulary:
    def __init__(self, file: GgufFile) -> None:
        self._file = file
        self.model = file.get(f"{PREFIX}model", str, "none")
        self.is_sentencepiece = self.model in ("llama", "gemma4")
        self.tokens: list[str] = file.get(f"{PREFIX}tokens", list, [])
        self.types = self.for_each_token("token_type", TokenType.NORMAL)
        ends = {self.token_id(role) for role in ("eos", "eot", "eom")}
        # In Harmony, `<|end|>` ends each message of a reply but the last.
        end_tokens = _END_TOKENS - ({"<|end|>"} if "<|return|>" in self.tokens else set())
        for index, (token, kind) in enumerate(zip(self.tokens, self.types, strict=True)):
            # In Gemma's vocabulary, `</s>` is a user-defined tag of HTML.
            if token in end_tokens or (token, kind) == ("</s>", TokenType.CONTROL):
                ends.add(index)
                self.types[index] = TokenType.CONTROL  # some published files mislabel it
            elif self.model == "gemma4" and token in _GEMMA4_CONTROLS:
                self.types[index] = TokenType.CONTROL
        self.end_ids = sorted(index for index in ends if index is not None)

    def for_each_token(self, key: str, default: int) -> list[Any]:
        values = self._file.get(PREFIX + key, array, array("i", [default]) * len(self.tokens))
        if len(values) != len(self.tokens):
            raise self._file.error(f"has {len(self.tokens)} tokens, but {len(values)} in {PREFIX}{key}")
        return values.tolist()

    def token_id(self, role: str) -> int | None:
        """As in llama.cpp, an id that is out of range counts as none."""
        default = _SENTENCEPIECE_IDS.get(role, -1) if self.model == "llama" else -1
        index = self._file.get(f"{PREFIX}{role}_token_id", int, default)
        return index if index >= 0 and (index < len(self.tokens) or not self.tokens) else None


def generation_config(file: GgufFile, vocabulary: Vocabulary) -> dict[str, Any]:
    """What Tercet cannot apply keeps its key from the file, for render to refuse unless the operator overrides it."""
    config: dict[str, Any] = {"eos_token_id": vocabulary.end_ids}
    for key, (name, kind) in _SAMPLING_KEYS.items():
        if _SAMPLING + key in file.metadata:
            config[name] = max(file.get(_SAMPLING + key, kind), 0)
    if suppressed := file.get(f"{PREFIX}suppress_tokens", array, array("i")):
        config["suppress_tokens"] = suppressed.tolist()
    if (last_n := file.get(f"{_SAMPLING}penalty_last_n", int, -1)) == 0:
        config.pop("repetition_penalty", None)
    unsupported = {
        "penalty_last_n": last_n if last_n > 0 and config.get("repetition_penalty", 1) != 1 else 0,
        "mirostat": file.get(f"{_SAMPLING}mirostat", int, 0),
        "xtc_probability": file.get(f"{_SAMPLING}xtc_probability", float, 0.0),
        "sequence": file.get(f"{_SAMPLING}sequence", str, ""),
    }
    return config | {_SAMPLING + key: value for key, value in unsupported.items() if value}
