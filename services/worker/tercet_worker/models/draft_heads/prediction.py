"""A checkpoint's own multi-token prediction layer: one more of its family's layers, with its embedding and head."""

from torch import Tensor, nn

from tercet.runtime.errors import StartupError
from tercet_worker.kernels.base import Batch
from tercet_worker.kernels.operations.elementwise import Normalized, columns_of
from tercet_worker.layers.attention import Attention
from tercet_worker.layers.decoder_layer import DecoderLayer
from tercet_worker.layers.latent_attention import LatentAttention
from tercet_worker.layers.weights import WeightLoader
from tercet_worker.models.decoder import Decoder
from tercet_worker.models.draft_heads.base import DraftHead
from tercet_worker.models.tensor_names import PredictionNames


class PredictionLayer(DraftHead):
    def __init__(self, decoder: Decoder, names: PredictionNames, loader: WeightLoader) -> None:
        super().__init__(decoder)
        self.hidden_size = size = decoder.hidden_size
        self.embedding, self._logits, self.values_read = decoder.embedding, decoder.logits, decoder.vocab_size * size
        self.embedding_norm, self.hidden_norm, self.final_norm = (
            decoder.build_norm(loader.under(name))
            for name in (names.embedding_norm, names.hidden_norm, names.final_norm)
        )
        self.projection = self.kernels.matrix(loader.take_weight(f"{names.projection}.weight", size, 2 * size))
        numbered = enumerate(names.layers, decoder.config["num_hidden_layers"])
        first, *others = (decoder.build_layer(loader.under(name), index) for index, name in numbered)
        if not isinstance(first.mixer, Attention | LatentAttention) or any(layer.mixer for layer in others):
            raise StartupError("A prediction layer must start with attention and have no other mixer; use ngram.")
        assert first.mixer_norm
        self.attention_norm, self.attention = first.mixer_norm, first.mixer
        rest = DecoderLayer(feed_forward_norm=first.feed_forward_norm, feed_forward=first.feed_forward)
        self.feed_forwards = nn.ModuleList([rest, *others])

    def before_attention(self, batch: Batch) -> tuple[Tensor, Tensor]:
        inputs = self.kernels.embed(self.embedding, batch), self.kernels.input_embeds(batch, self.hidden_size)
        pairs = zip(inputs, (self.embedding_norm, self.hidden_norm), strict=True)
        both = self.elementwise.join([Normalized(columns_of(x), norm.weight, norm.eps) for x, norm in pairs])
        return self.attention_norm.forward(self.kernels.linear(both, self.projection))

    def after_attention(self, x: Tensor, residual: Tensor, batch: Batch) -> Tensor:
        for layer in self.feed_forwards:
            x, residual = layer.forward(x, residual, None, batch)
        return self.final_norm.forward(x, residual)[0]

    def logits(self, hidden: Tensor) -> Tensor:
        return self._logits(hidden)
