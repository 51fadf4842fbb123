"""RoBERTa, XLM-RoBERTa and CamemBERT: positions start after the padding token's id."""

import torch
from torch import Tensor

from tercet.model.pooling.spec import first_position
from tercet_worker.kernels.base import Batch
from tercet_worker.models.encoders.bert import Bert


class Roberta(Bert):
    body = "roberta"
    dense_name, classifier_name = "classifier.dense", "classifier.out_proj"

    def position_ids(self, batch: Batch) -> Tensor:
        """A padding token within the text has the position of its own id, and is not counted."""
        padding = first_position(self.config) - 1
        real = (batch.token_ids != padding).long()
        counts = real.cumsum(0)
        first_rows = torch.arange(len(real), device=real.device) - batch.positions
        return (counts - (counts - real)[first_rows]) * real + padding
