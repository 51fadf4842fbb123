"""Decoders with multi-head latent attention."""

from tercet_worker.models.decoder import Decoder
from tercet_worker.models.latent.deepseek_v3 import DeepseekV3
from tercet_worker.models.latent.deepseek_v32 import DeepseekV32
from tercet_worker.models.latent.glm4_moe_lite import Glm4MoeLite
from tercet_worker.models.latent.glm_moe_dsa import GlmMoeDsa

FAMILIES: dict[str, type[Decoder]] = {
    "deepseek_v3": DeepseekV3,
    "deepseek_v32": DeepseekV32,
    "glm4_moe_lite": Glm4MoeLite,
    "glm_moe_dsa": GlmMoeDsa,
}
