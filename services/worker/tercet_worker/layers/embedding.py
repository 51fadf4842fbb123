"""From token ids to hidden states, and from hidden states to logits."""

from torch import Tensor, nn
from torch.nn import functional

from tercet_worker.kernels.base import Batch
from tercet_worker.layers.weights import WeightLoader


class Embedding(nn.Module):
    """Every rank holds the whole table."""

    def __init__(self, loader: WeightLoader, table: Tensor) -> None:
        super().__init__()
        self.kernels, self.matrix = loader.kernels, loader.matrix(table)

    def forward(self, batch: Batch) -> Tensor:
        return self.kernels.embed(self.matrix, batch)


class ParallelLMHead(nn.Module):
    """The ranks split the vocabulary. On a single rank, a head that is `tied_to` an embedding shares its memory."""

    def __init__(self, loader: WeightLoader, table: Tensor, tied_to: Embedding | None = None) -> None:
        super().__init__()
        self.kernels, self.group, self.vocab_size = loader.kernels, loader.group, len(table)
        height = -(-len(table) // self.group.size)
        own = table[self.group.rank * height :][:height]
        if len(own) < height:  # all_gather needs equal parts
            own = functional.pad(own, (0, 0, 0, height - len(own)))
        self.matrix = tied_to.matrix if tied_to and self.group.size == 1 else loader.matrix(own)

    def forward(self, hidden: Tensor) -> Tensor:
        logits = self.group.all_gather(self.kernels.linear(hidden, self.matrix))
        return logits[:, : self.vocab_size].float().contiguous()
