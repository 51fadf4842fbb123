"""Decoders in which most layers have a recurrent mixer, and a few have attention."""

from tercet_worker.models.decoder import Decoder
from tercet_worker.models.hybrid import granitemoehybrid, lfm2, nemotron_h, qwen3_5, qwen3_5_moe, qwen3_next

FAMILIES: dict[str, type[Decoder]] = {
    "granitemoehybrid": granitemoehybrid.GraniteMoeHybrid,
    "lfm2": lfm2.Lfm2,
    "nemotron_h": nemotron_h.NemotronH,
    "qwen3_5_moe_text": qwen3_5_moe.Qwen35Moe,
    "qwen3_5_text": qwen3_5.Qwen35,
    "qwen3_next": qwen3_next.Qwen3Next,
}
