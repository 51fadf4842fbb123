"""The card by which render and worker tell a gateway what they serve."""

from tercet.model.config import ModelConfig
from tercet.model.pooling.spec import PoolingSpec
from tercet.v1 import PROTOCOL_REVISION
from tercet.v1.model_pb2 import ModelCard, PoolingCard, Task


def model_card(model: ModelConfig) -> ModelCard:
    return ModelCard(
        task=Task.Value(f"TASK_{model.task.upper()}"),
        pooling=_pooling_card(model.pooling) if model.pooling else None,
        names=model.served_names,
        root=model.name,
        context_len=model.max_model_len,
        vocab_size=model.vocab_size,
        tokenizer_fingerprint=model.tokenizer_fingerprint,
        protocol_revision=PROTOCOL_REVISION,
    )


def _pooling_card(spec: PoolingSpec) -> PoolingCard:
    return PoolingCard(
        output_size=spec.output_size,
        labels=spec.labels,
        matryoshka=spec.matryoshka,
        matryoshka_dimensions=spec.matryoshka_dimensions,
        truncate_prompt_tokens=spec.truncate_prompt_tokens,
        truncation_side=spec.truncation_side,
        similarity=spec.similarity,
        prompts_fingerprint=spec.prompts_fingerprint,
    )
