"""Guides made with llguidance. No other part of a worker imports it."""

import functools
from collections.abc import Sequence
from concurrent.futures import Future
from pathlib import Path

import numpy as np
from llguidance import LLMatcher, LLTokenizer

from tercet.model import grammar_tokenizer
from tercet_worker.structured_output.base import Guide, GuideError, GuideSpec, Mask, ThinkingBudget


class _ThinkingCounter:
    """Counts the tokens of reasoning, and says which token must come next once they are spent."""

    def __init__(self, budget: ThinkingBudget, tokenizer: LLTokenizer) -> None:
        self._tokenizer = tokenizer
        # Where the markers are tokens of their own, other tokens that spell them are only text.
        self._by_id = tokenizer.is_special_token(budget.closing_token_ids[0])
        self._budget, self._opening, self._closing = budget, budget.opening.encode(), budget.closing.encode()
        self._text, self._spent, self._num_forced = b"", 0, 0
        self._over = False

    @property
    def forced(self) -> int | None:
        due = not (self._over or self._opening) and self._spent >= self._budget.max_tokens
        return self._budget.closing_token_ids[self._num_forced] if due else None

    def advance(self, token_id: int) -> None:
        if self._over:
            return
        text = self._tokenizer.decode_bytes([token_id])
        if token_id == self.forced:
            self._num_forced += 1
            self._over = self._num_forced == len(self._budget.closing_token_ids)
        elif self._opening:
            spelled = self._by_id and not self._text and text.strip() and not self._tokenizer.is_special_token(token_id)
            self._text = (self._text + text).lstrip()
            if spelled:
                self._over = True
            elif self._text.startswith(self._opening):
                self._opening = b""
            else:
                self._over = not self._opening.startswith(self._text)
        else:
            self._spent += 1
            self._text = self._text[-len(self._closing) :] + text
            self._over = token_id == self._budget.closing_token_ids[0] if self._by_id else self._closing in self._text


def _failure(matcher: LLMatcher, otherwise: str) -> GuideError:
    return GuideError(grammar_tokenizer.TOO_COMPLEX if grammar_tokenizer.met_a_limit(matcher) else otherwise)


class _Guide:
    def __init__(self, spec: GuideSpec, tokenizer: LLTokenizer, matcher: LLMatcher | None, vocab_size: int) -> None:
        self._tokenizer, self._matcher, self._eos_token_ids = tokenizer, matcher, spec.eos_token_ids
        self._thinking = _ThinkingCounter(spec.budget, tokenizer) if spec.budget else None
        self._mask_bytes = -(-vocab_size // 8)
        self.num_accepted = 0

    def accept_tokens(self, token_ids: Sequence[int]) -> None:
        self.num_accepted += len(token_ids)
        for token_id in token_ids:
            if self._thinking:
                self._thinking.advance(token_id)
            if token_id in self._eos_token_ids:  # under ignore_eos, the grammar goes on as if it had not come
                continue
            if self._matcher and not self._matcher.consume_token(token_id):
                raise _failure(self._matcher, "the output so far breaks the grammar")

    def mask(self) -> Mask | None:
        forced = self._thinking.forced if self._thinking else None
        mask = self._grammar_mask(self._matcher) if self._matcher else None
        # In the middle of a character a grammar cannot take the closing marker yet, and reasoning runs on a little.
        if forced is not None and (mask is None or mask.bits[forced // 8] >> forced % 8 & 1):
            mask = Mask(bytearray(self._mask_bytes), must_end=False)
            mask.bits[forced // 8] = 1 << forced % 8
        return mask

    def _grammar_mask(self, matcher: LLMatcher) -> Mask:
        bits = bytearray(memoryview(matcher.compute_bitmask())[: self._mask_bytes])
        if matcher.is_error():
            raise _failure(matcher, "the grammar has come to a dead end")
        if not matcher.is_accepting():
            return Mask(bits, must_end=False)
        if (own_end := self._tokenizer.eos_token) // 8 < len(bits):
            bits[own_end // 8] &= ~(1 << own_end % 8)
        must_end = not np.frombuffer(bits, np.uint8).any()
        for token_id in self._eos_token_ids:
            bits[token_id // 8] |= 1 << token_id % 8
        return Mask(bits, must_end)


class GuideCompiler:
    """Compiles in threads, where llguidance drops the GIL, so that a hard grammar delays only its own request."""

    def __init__(self, tokenizer_folder: Path | None, vocab_size: int) -> None:
        """Without a tokenizer it refuses every grammar."""
        self._tokenizer = grammar_tokenizer.load(tokenizer_folder, vocab_size) if tokenizer_folder else None
        self._vocab_size = vocab_size
        self._threads = grammar_tokenizer.compiler_threads(2)
        self._compiled = functools.lru_cache(32)(self._compile)

    def submit(self, spec: GuideSpec, output_token_ids: Sequence[int]) -> Future[Guide]:
        """A guide that has accepted the output so far, or a `GuideError`."""
        return self._threads.submit(self._build, spec, output_token_ids)

    def _build(self, spec: GuideSpec, output_token_ids: Sequence[int]) -> Guide:
        token_ids = [*spec.eos_token_ids, *output_token_ids, *(spec.budget.closing_token_ids if spec.budget else ())]
        if self._tokenizer is None or not all(0 <= token_id < self._vocab_size for token_id in token_ids):
            raise GuideError("the grammar is not for this worker's tokenizer")
        matcher = self._compiled(self._tokenizer, spec.grammar).deep_copy() if spec.grammar else None
        guide = _Guide(spec, self._tokenizer, matcher, self._vocab_size)
        guide.accept_tokens(output_token_ids)
        return guide

    @staticmethod
    def _compile(tokenizer: LLTokenizer, grammar: str) -> LLMatcher:
        matcher = LLMatcher(tokenizer, grammar, log_level=0, limits=grammar_tokenizer.LIMITS)
        if matcher.is_error():
            raise GuideError("the grammar does not compile")
        return matcher
