"""Decoders whose layers are attention and a mixture of experts."""

from tercet_worker.models.decoder import Decoder
from tercet_worker.models.moe import glm4_moe, gpt_oss, granitemoe, minimax_m2, mixtral, qwen3_moe

FAMILIES: dict[str, type[Decoder]] = {
    "glm4_moe": glm4_moe.Glm4Moe,
    "gpt_oss": gpt_oss.GptOss,
    "granitemoe": granitemoe.GraniteMoe,
    "minimax_m2": minimax_m2.MiniMaxM2,
    "mixtral": mixtral.Mixtral,
    "qwen3_moe": qwen3_moe.Qwen3Moe,
}
