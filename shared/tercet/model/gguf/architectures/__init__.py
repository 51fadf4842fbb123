"""For each `general.architecture`: the config.json that a file's metadata stands for, and the tensors that it needs."""

from collections.abc import Callable

from tercet.model.gguf.architectures import dense, gemma, granite, hybrid, latent, moe
from tercet.model.gguf.architectures.keys import Keys
from tercet.model.gguf.architectures.modules import Description
from tercet.model.gguf.file import GgufFile

ARCHITECTURES: dict[str, Callable[[Keys], Description]] = {
    "deepseek2": latent.deepseek_v3,
    "deepseek32": latent.deepseek_v32,
    "gemma3": gemma.gemma3,
    "gemma4": gemma.gemma4,
    "glm-dsa": latent.glm_moe_dsa,
    "glm4moe": moe.glm4_moe,
    "gpt-oss": moe.gpt_oss,
    "granite": granite.granite,
    "granitehybrid": granite.granite,
    "granitemoe": granite.granite,
    "lfm2": hybrid.lfm2,
    "llama": lambda keys: moe.mixtral(keys) if keys.optional("expert_count", int) else dense.llama(keys),
    "minimax-m2": moe.minimax_m2,
    "mistral3": dense.ministral3,
    "nemotron_h": hybrid.nemotron_h,
    "nemotron_h_moe": hybrid.nemotron_h,
    "olmo2": dense.olmo3,
    "phi3": dense.phi3,
    "qwen2": dense.qwen2,
    "qwen3": dense.qwen3,
    "qwen35": hybrid.qwen3_5,
    "qwen35moe": hybrid.qwen3_5,
    "qwen3moe": moe.qwen3_moe,
    "qwen3next": hybrid.qwen3_5,
    "smollm3": dense.smollm3,
}


def describe(file: GgufFile) -> Description:
    """It refuses whatever Tercet would not compute as it is meant."""
    if file.get("general.type", str, "model") != "model":
        raise file.unsupported("general.type", "give the language model's own file")
    if (architecture := file.get("general.architecture", str)) not in ARCHITECTURES:
        advice = f"Tercet reads {', '.join(ARCHITECTURES)} from GGUF, so serve the model's safetensors checkpoint"
        raise file.unsupported("general.architecture", advice)
    description = ARCHITECTURES[architecture](keys := Keys(file, architecture))
    keys.refuse_unread()
    return description
