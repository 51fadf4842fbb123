"""Which tiles suit attention. `keys` is the only field that should change any bits, and start-up checks that."""

from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import torch
from torch import Tensor

from tercet_worker.kernels.triton import tuned
from tercet_worker.kernels.triton.linear.methods import MethodChooser
from tercet_worker.kernels.triton.linear.packing import has_warpgroups
from tercet_worker.kernels.triton.linear.tiles import Card


class Tile(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int


class Tiles(NamedTuple):
    prefill: Tile
    decode: Tile
    split_decode: Tile  # for so few sequences that their segments are spread over programs


class Problem(NamedTuple):
    group: int  # query heads for each key and value head
    head_block: int
    fp8: bool
    deterministic: bool

    def name(self, phase: str) -> str:
        """In the tuned tiles. `phase` is a field of `Tiles`."""
        extras = ", FP8 cache" * self.fp8 + ", deterministic" * self.deterministic
        return f"attention in {phase}, groups of {self.group} heads of {self.head_block}{extras}"

    def usual_tiles(self, card: Card) -> Tiles:
        """Each has room for a whole group of query heads."""
        least, warpgroups = max(16, 1 << (self.group - 1).bit_length()), has_warpgroups(card.capability)
        if self.head_block > 256:
            return Tiles(*[Tile(least, 16, 8, 2)] * 3)
        if self.head_block > 128:
            queries, keys, stages = 32 if self.deterministic else 64, 32, 2
        elif self.fp8 and self.head_block == 128 and not warpgroups:  # decoding takes registers
            queries, keys, stages = 64 if self.deterministic else 128, 32, 3
        else:  # more keys would spill registers
            queries, keys, stages = 128, 64 if warpgroups or not self.deterministic or self.head_block <= 64 else 32, 3
        prefill, decode = Tile(max(queries, least), keys, 8, stages), Tile(least, keys, 4, 3)
        if self.deterministic and card.capability[0] == 9 and self.head_block <= 128:
            prefill = prefill._replace(stages=5)  # its registers leave room for one program on an SM anyway
            if self.fp8:  # for the small tiles' instruction, the compiler groups widened numbers in another order
                decode = decode._replace(queries=max(64, least))
        return Tiles(prefill, decode, decode)


def choose(
    problem: Problem, card: Card, found: tuned.Tuned, chooser: MethodChooser, sample: Callable[[Tiles], list[Tensor]]
) -> Tiles:
    """The tuned tiles or the usual ones, whichever first gives the right bits. `sample` is `attention_samples`.

    A small tile gets another instruction of the tensor core than a large one, and nothing promises that both round
    alike. So the last resort is to decode with the tile of prefill."""
    usual = problem.usual_tiles(card)
    best = Tiles._make(tuned.tile_for(found, problem.name(phase), tile) for phase, tile in usual._asdict().items())
    if not chooser.checks or (best == usual and not problem.deterministic):
        return best
    results, uniform = cache(sample), Tiles(*[usual.prefill] * 3)

    def is_right(tiles: Tiles) -> bool:
        if not problem.deterministic:
            return all(map(torch.equal, results(tiles), results(usual)))
        prefill = results(usual)[0]
        return all(torch.equal(result, prefill[:, -result.shape[1] :]) for result in results(tiles))

    options = {best: "a tuned tile"} | {usual: "the tile for decodes"} | {uniform: "the tile for prefill"}
    for tiles, name in options.items():
        if (tiles == usual and not problem.deterministic) or chooser.passes(
            "attention", name, partial(is_right, tiles)
        ):
            return tiles
    chooser.give_up("attention, whose bits depend on the batch")
    return usual
