"""One sequence's part of the cache."""

from array import array

from tercet.model.block_hashes import BlockHasher

REWRITTEN_TOKENS = 8
"""The next turn may spell the last few tokens of a prompt or a reply differently, as templates that reason do."""


class BlockTable:
    """Only the manager changes it."""

    __slots__ = (
        *("block_ids", "hasher", "held", "num_prompt", "num_published", "num_slots", "reserved"),
        *("reuse_points", "slid_to", "snapshots", "state_slot", "states", "token_ids"),
    )

    def __init__(self, token_ids: "array[int]", hasher: BlockHasher, num_prompt: int) -> None:
        self.token_ids, self.hasher = token_ids, hasher  # the sequence's own array, which grows
        self.num_prompt = num_prompt
        self.clear()

    def clear(self) -> None:
        self.held = False
        self.block_ids: list[array[int]] = []  # for each group of tokens. Those that have left a window mean nothing
        self.reserved: list[list[int]] = []  # for each group, all that it holds while it waits for a load
        self.num_slots = 0  # the positions before this have a slot in every such group
        self.slid_to = 0  # windows hold the blocks that are needed to go on from the start of this one
        self.num_published = 0  # leading blocks that came from the prefix cache, or were offered to it
        self.reuse_points: tuple[int, ...] = ()  # block edges from which other requests are likely to go on
        # The state after `n` tokens is in `states[n]` if it is kept apart. If not, each step updates `state_slot`.
        self.state_slot = -1  # none
        self.states: dict[int, int] = {}
        self.snapshots: list[tuple[int, bytes]] = []  # its latest, by position, with the hashes of those to discard

    def hash_at(self, edge: int, block_size: int) -> bytes:
        """Of the block that ends there."""
        return self.hasher.hash_of_block(self.token_ids, edge // block_size - 1, block_size)
