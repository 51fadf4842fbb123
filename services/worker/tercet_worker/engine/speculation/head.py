"""Draft tokens from a head on the model's own hidden states: a multi-token prediction layer, or EAGLE-3.

The runner has already cached all but a sequence's last token. No features come before a first token, so the first
slot of the head's cache means nothing. Attention does not care where a key lies, so the last token's is put there.
"""

from array import array
from collections import abc
from typing import NamedTuple

import torch

from tercet_worker.engine.sampling.sampler import SamplerOutput
from tercet_worker.engine.sequence import DraftSequence, Sequence
from tercet_worker.engine.speculation.costs import AttentionCost
from tercet_worker.engine.speculation.head_runner import HeadRow, HeadRunner
from tercet_worker.engine.speculation.proposer import ModelDraftState, Proposer
from tercet_worker.kv_cache.manager import KVCacheManager


class _Draft(NamedTuple):
    sequence: DraftSequence
    max_len: int
    block_ids: "array[int]"
    sees_first_slot: bool  # it has not left the head's window

    def next_row(self) -> HeadRow:
        token_ids = self.sequence.token_ids
        position = slot = last_visible = len(token_ids) - 1
        if self.sees_first_slot:
            last_visible = position - 1
            slot = 0 if len(token_ids) == len(self.sequence.parent.token_ids) else last_visible
        return HeadRow(token_ids[position], position, slot, last_visible, self.block_ids)


class HeadProposer(Proposer):
    def __init__(self, runner: HeadRunner, cache: KVCacheManager, cost: float, attention: AttentionCost) -> None:
        self._runner, self._cache, self.cost, self.attention = runner, cache, cost, attention

    def acceptance_rate(self, sequence: Sequence) -> float:
        state: ModelDraftState = sequence.draft_state or ModelDraftState(sequence.request)
        sequence.draft_state = state
        return state.updated_rate(sequence)

    def propose(self, wanted: dict[Sequence, int]) -> list[abc.Sequence[int]]:
        started = [self._start(one, count) for one, count in wanted.items() if self._runner.can_draft(one)]
        if drafts := self._with_own_first_blocks(started):
            self._extend(drafts)
        found = {draft.sequence.parent: draft.sequence for draft in drafts}
        for sequence in wanted:
            state, length = sequence.draft_state, len(sequence.token_ids)
            state.start, state.token_ids = length, found.get(sequence, sequence).token_ids[length:]
        return [sequence.draft_state.token_ids for sequence in wanted]

    def _start(self, sequence: Sequence, count: int) -> _Draft:
        length, window = len(sequence.token_ids), self._runner.head.window
        sees_first_slot = not window or length <= window
        if window and sees_first_slot:  # beyond this, the window would leave the key that is out of its place
            count = min(count, window + 2 - length)
        draft = DraftSequence(sequence, (), sequence.draft_state.request)
        return _Draft(draft, length + count, sequence.block_table.block_ids[0], sees_first_slot)

    def _with_own_first_blocks(self, drafts: list[_Draft]) -> list[_Draft]:
        """Of those that share a first block, one can write its first slot. The others get a copy, or no draft."""
        own, sharing, taken = list[_Draft](), list[_Draft](), set[int]()
        for draft in drafts:
            (sharing if draft.sees_first_slot and draft.block_ids[0] in taken else own).append(draft)
            if draft.sees_first_slot:
                taken.add(draft.block_ids[0])
        if sharing and (copies := self._cache.spare_blocks(len(sharing))):
            self._runner.copy_blocks([draft.block_ids[0] for draft in sharing[: len(copies)]], copies)
            for draft, copy in zip(sharing, copies, strict=False):
                own.append(draft._replace(block_ids=array("q", [copy]) + draft.block_ids[1:]))
        return own

    @torch.inference_mode()
    def _extend(self, drafts: list[_Draft]) -> None:
        """Token by token, each from the head's own result for the one before."""
        runner, kernels = self._runner, self._runner.head.kernels
        features = runner.last_features(draft.sequence.parent for draft in drafts)
        while drafts:
            features, logits = runner.run_head([draft.next_row() for draft in drafts], features)
            results, unfinished = SamplerOutput(kernels, logits, [draft.sequence for draft in drafts]).results(), []
            for index, (draft, result) in enumerate(zip(drafts, results, strict=True)):
                if result.token_id is not None:
                    draft.sequence.token_ids.append(result.token_id)
                    if len(draft.sequence.token_ids) < draft.max_len:
                        unfinished.append(index)
            if 0 < len(unfinished) < len(drafts):
                features = features[kernels.upload(torch.tensor(unfinished))]
            drafts = [drafts[index] for index in unfinished]
