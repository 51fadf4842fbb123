"""Whether a model is served for pooling, and how, from its files and the flags. Plain data, with no torch."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from tercet.model import checkpoint
from tercet.model.pooling import sentence_modules
from tercet.model.pooling.pooler_config import MODES, parse_pooler_config
from tercet.model.pooling.sentence_modules import Dense, MessageFormat, Modules, Normalize
from tercet.runtime.errors import StartupError

PoolingTask = Literal["embed", "classify", "token_embed", "token_classify"]
Head = Literal["none", "sequence", "token", "vocabulary"]
_Config = Mapping[str, Any]

# Positions count on from the padding token's id in these.
_OFFSET_POSITIONS = {"roberta", "xlm-roberta", "xlm-roberta-xl", "roberta-prelayernorm", "camembert", "mpnet"}
_OFFSET_POSITIONS |= {"data2vec-text", "ibert", "longformer", "luke", "xmod"}
# Besides those, and every type with "bert" in its name.
_ENCODERS = {"bart", "big_bird", "electra", "ernie", "esm", "funnel", "gte", "mt5", "new", "roformer", "t5", "xlm"}
_POOLING_ENDINGS = ("Classification", "Model", "ForMaskedLM", "ForPreTraining", "ForTextEncoding")


@dataclass(frozen=True)
class PoolingSpec:
    """The stages, in order: the model, `modes`, `head`, `steps`, the cut to size, the logits' scaling, `activation`."""

    task: PoolingTask
    output_size: int
    labels: tuple[str, ...] = ()
    causal: bool = False
    """A language model, not an encoder."""
    lowercase: bool = False
    """The tokenizer is to put text in lower case."""
    prompts: Mapping[str, str] = field(default_factory=dict)
    """By name. One goes before a text, or into a system message if there are `messages`."""
    default_prompt: str = ""
    pools_prompt: bool = True
    """If not, the tokens of a prompt before a text are left out of `modes`."""
    messages: MessageFormat | None = None
    """Texts and pairs go through the tokenizer's chat template."""
    joins_pairs: bool = False
    """Without a template, a query and a document become one text, rather than the tokenizer's form for a pair."""
    trailing_padding: int | None = None
    """The head reads the last token that is not this one."""
    truncate_prompt_tokens: int = 0
    """For requests that do not say. 0 refuses a long input."""
    truncation_side: str = "right"
    default_len: int | None = None
    """The longest input that the model was tuned for, if it says."""
    modes: tuple[str, ...] = ()
    """By sentence-transformers' names; their results are concatenated. Empty for a task with an output per token."""
    head: Head = "none"
    """The checkpoint's classifier for a sequence or for tokens, or the rows of its LM head for `score_tokens`."""
    score_tokens: tuple[int | str, ...] = ()
    """One for each output, or a no and a yes whose difference is the only output."""
    steps: tuple[Dense | Normalize, ...] = ()
    logit_mean: float = 0.0
    logit_sigma: float = 1.0
    activation: str = "normalize"
    use_activation: bool = True
    matryoshka: bool = False
    matryoshka_dimensions: tuple[int, ...] = ()
    cuts_last: bool = False
    """The cut to `output_size` follows the activation, as sentence-transformers' `truncate_dim` does."""
    similarity: str = "cosine"

    @property
    def prompts_fingerprint(self) -> str:
        """Empty for a model that takes texts as they are."""
        if not (self.messages or any(self.prompts.values())):
            return ""
        settings = sorted(self.prompts.items()), self.default_prompt, self.pools_prompt, self.messages
        return hashlib.sha256(repr(settings).encode()).hexdigest()[:32]


def resolve_pooling(
    config: _Config, saved: Modules | None, runner: str, convert: str, pooler_config: _Config
) -> PoolingSpec | None:
    """None for a model that generates. `saved` is what sentence-transformers saved with the model, if anything."""
    architecture = next(iter(config.get("architectures") or ()), "")
    converted = convert in ("embed", "classify")
    if runner == "generate" or not (runner == "pooling" or converted or saved or _is_for_pooling(config, architecture)):
        if converted or pooler_config:
            flag = "--convert" if converted else "--pooler-config"
            raise StartupError(f"{flag} is for pooling, but the model would generate; pass --runner pooling.")
        return None

    settings, modules = parse_pooler_config(pooler_config), saved or Modules()
    head = _head(config, architecture, modules, convert)
    task = settings.get("task") or _task(head, modules, convert)
    if converted and not task.endswith(convert):
        raise StartupError(f"--convert {convert} does not go with the task {task}; drop one of them.")
    causal = _is_causal(config, architecture)
    modes: tuple[str, ...] = ()
    if not task.startswith("token_"):
        own = modules.modes or ("lasttoken" if causal else "cls",)
        modes = (MODES[settings["seq_pooling_type"]],) if "seq_pooling_type" in settings else own
    inputs = modules.inputs
    spec = PoolingSpec(
        task,
        0,
        causal=causal,
        lowercase=inputs.lowercase,
        default_len=inputs.max_len,
        modes=modes,
        joins_pairs=causal and not modules.cross_encoder,
        truncate_prompt_tokens=settings.get("truncate_prompt_tokens", 0),
        truncation_side=settings.get("truncation_side", inputs.truncation_side),
    )
    if modules.cross_encoder == (task == "classify"):  # what was saved for an embedder does not suit a reranker
        spec = replace(spec, prompts=inputs.prompts, default_prompt=inputs.default_prompt, messages=inputs.messages)
        spec = replace(spec, pools_prompt=modules.pools_prompt or not modes)
    if causal and task == "classify" and head == "sequence" and "seq_pooling_type" not in settings:
        spec = replace(spec, trailing_padding=config.get("pad_token_id"))
    if task.endswith("embed"):
        spec = _embedder(spec, config, modules, settings)
    else:
        spec = _classifier(replace(spec, head=head), config, modules, settings)
    return replace(spec, use_activation=settings.get("use_activation", spec.use_activation))


def pooling_context_len(spec: PoolingSpec, config: _Config, requested: int | None) -> int:
    positions = config.get("max_position_embeddings") or config.get("n_positions")
    if positions:
        positions -= first_position(config)
    # A tokenizer with no limit states an enormous one.
    if requested is None and spec.default_len and spec.default_len < (positions or 2**31):
        requested = spec.default_len
    length = checkpoint.context_len({"max_position_embeddings": positions}, requested)
    if spec.truncate_prompt_tokens > length:
        raise StartupError(
            f"truncate_prompt_tokens in --pooler-config is {spec.truncate_prompt_tokens}, more than the context of "
            f"{length} tokens; give -1 for the whole context."
        )
    return length


def first_position(config: _Config) -> int:
    if config.get("model_type") not in _OFFSET_POSITIONS:
        return 0
    padding = config.get("pad_token_id")
    return 2 if padding is None or config["model_type"] == "mpnet" else int(padding) + 1


def _is_for_pooling(config: _Config, architecture: str) -> bool:
    if not architecture:
        return _is_encoder(config)
    return architecture.endswith(_POOLING_ENDINGS) and not architecture.endswith(("HeadModel", "HeadsModel"))


def _is_encoder(config: _Config) -> bool:
    kind = config.get("model_type", "")
    return ("bert" in kind or kind in _OFFSET_POSITIONS | _ENCODERS) and not config.get("is_decoder")


def _is_causal(config: _Config, architecture: str) -> bool:
    looks_ahead = config.get("use_bidirectional_attention") or config.get("is_causal") is False
    return not (looks_ahead or _is_encoder(config) or architecture.endswith("ForMaskedLM"))


def _head(config: _Config, architecture: str, modules: Modules, convert: str) -> Head:
    if modules.score_tokens or config.get("classifier_from_token"):
        return "vocabulary"
    if modules.modes:
        return "none"
    if architecture.endswith("ForTokenClassification"):
        return "token"
    return "sequence" if architecture.endswith("ForSequenceClassification") or convert == "classify" else "none"


def _task(head: Head, modules: Modules, convert: str) -> PoolingTask:
    if convert != "embed" and (head != "none" or modules.cross_encoder or convert == "classify"):
        return "token_classify" if head == "token" else "classify"
    return "token_embed" if modules.steps and not modules.modes else "embed"


def _width(spec: PoolingSpec, config: _Config, steps: tuple[Dense | Normalize, ...]) -> int:
    keys = ("word_embed_proj_dim", "hidden_size", "dim", "n_embd", "d_model")
    width = next((value for key in keys if isinstance(value := config.get(key), int)), None)
    if width is None:
        raise StartupError("The model's config.json lacks 'hidden_size'; add it, or use --hf-overrides.")
    width *= len(spec.modes) or 1
    for step in steps:
        if isinstance(step, Dense):
            if step.in_features != width:
                raise StartupError(
                    f"The module {step.path} takes {step.in_features} values but would get {width}; "
                    "leave the task and the pooling type as the model has them."
                )
            width = step.out_features
    return width


def _embedder(spec: PoolingSpec, config: _Config, modules: Modules, settings: _Config) -> PoolingSpec:
    if stray := {"logit_mean", "logit_sigma"} & set(settings):
        raise StartupError(f"{min(stray)} in --pooler-config is for classifiers; drop it.")
    normalizes = modules.steps[-1:] == (Normalize(),)
    steps = modules.steps[:-1] if normalizes else modules.steps
    width = _width(spec, config, steps)
    listed = tuple(config.get("matryoshka_dimensions") or ())
    matryoshka = bool(listed or config.get("is_matryoshka"))
    if size := settings.get("dimensions"):
        if not matryoshka:
            raise StartupError(
                "dimensions in --pooler-config needs a Matryoshka model; if this is one, set is_matryoshka with "
                "--hf-overrides."
            )
        if size > width or (listed and size not in listed):
            wanted = f"one of {list(listed)}" if listed else f"at most {width}"
            raise StartupError(f"dimensions in --pooler-config is {size}; give {wanted}.")
    cuts_last = not size and spec.task == "embed" and (modules.dimensions or width) < width
    size = size or (modules.dimensions if cuts_last else None) or width
    return replace(
        spec,
        output_size=size,
        cuts_last=cuts_last,
        similarity=modules.similarity,
        steps=steps,
        use_activation=normalizes or spec.task == "token_embed" or not modules.modes,
        matryoshka=matryoshka,
        matryoshka_dimensions=tuple(d for d in listed if d <= size) or ((size,) if listed else ()),
    )


def _classifier(spec: PoolingSpec, config: _Config, modules: Modules, settings: _Config) -> PoolingSpec:
    if "dimensions" in settings:
        raise StartupError("dimensions in --pooler-config is for embedding models; drop it.")
    names = config.get("id2label") or {}
    if spec.head == "vocabulary":
        tokens = modules.score_tokens or tuple(config["classifier_from_token"])
        size = 1 if modules.score_tokens else _num_scores(tokens, config.get("method"))
        spec = replace(spec, score_tokens=tokens)
    elif spec.head == "none" and modules.cross_encoder and modules.steps:
        size, spec = _width(spec, config, modules.steps), replace(spec, steps=modules.steps)
    elif spec.head == "none" or (spec.head == "token" and spec.task == "classify"):
        raise StartupError(f"The model has no head for the task {spec.task}; choose another task or model.")
    else:
        size = config.get("num_labels") or len(names) or 2
    labels = tuple(str(names[key]) for index in range(size) if (key := str(index)) in names)
    return replace(
        spec,
        output_size=size,
        labels=labels if len(labels) == len(names) == size else (),
        logit_mean=settings.get("logit_mean", 0.0),
        logit_sigma=settings.get("logit_sigma", 1.0),
        activation=_activation(config, modules, size),
    )


def _num_scores(tokens: tuple[int | str, ...], method: str | None) -> int:
    if method == "no_post_processing":
        return len(tokens)
    if method != "from_2_way_softmax" or len(tokens) != 2:
        raise StartupError(
            "classifier_from_token needs a method: from_2_way_softmax, with a token for no and one for yes, "
            "or no_post_processing; set it with --hf-overrides."
        )
    return 1


def _activation(config: _Config, modules: Modules, size: int) -> str:
    in_config = (config.get("sentence_transformers") or {}).get("activation_fn")
    if named := modules.activation or in_config or config.get("sbert_ce_default_activation_function"):
        return sentence_modules.activation_named(named)
    if modules.cross_encoder:
        return "sigmoid" if size == 1 else "identity"
    problem = config.get("problem_type")
    if problem == "regression":
        return "identity"
    return "sigmoid" if size == 1 or problem == "multi_label_classification" else "softmax"
