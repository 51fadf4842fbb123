"""Each token's bytes, which is all that detokenizing needs."""

from collections.abc import Iterable

from tercet.v1.render_pb2 import GetVocabularyResponse


class Vocabulary:
    def __init__(self, fetched: GetVocabularyResponse) -> None:
        self.token_bytes = list(fetched.token_bytes)
        self.special_ids = frozenset(fetched.special_token_ids)
        self.added_ids = frozenset(fetched.added_token_ids) | self.special_ids
        self.markers = {self.token_text(token_id): token_id for token_id in self.added_ids}
        """The added tokens, by their text. Other tokens may spell the same text, and are then only text."""
        self._adds_leading_space = fetched.adds_leading_space

    def __len__(self) -> int:
        return len(self.token_bytes)

    def token_text(self, token_id: int) -> str:
        """Part of a character shows as U+FFFD."""
        return self.token_bytes[token_id].decode(errors="replace")

    def decode(self, token_ids: Iterable[int]) -> str:
        """A whole text, special tokens included."""
        text = b"".join(self.token_bytes[token_id] for token_id in token_ids).decode(errors="replace")
        return text.removeprefix(" ") if self._adds_leading_space else text
