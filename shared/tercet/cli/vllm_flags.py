"""What Tercet does with each flag of `vllm serve` that is not one of its own. `vllm_translation` applies these tables.

A flag is written `name` if it is a switch, `name=` if it takes a value, and `name=...` if it takes several.
`name.key=` is a key of a JSON flag.
"""

from typing import Literal, NamedTuple

Arity = Literal["switch", "value", "list"]

_IGNORED = (
    # Kernels and compilation.
    """compilation-config= optimization-level= performance-mode= kernel-config= additional-config= ir-op-priority=
    cudagraph-capture-sizes=... max-cudagraph-capture-size= attention-backend= moe-backend= linear-backend=
    mamba-backend= mamba-ssu-algorithm= gdn-prefill-backend= kda-prefill-backend= kda-decode-backend=
    sparse-indexer-topk-backend= enable-flashinfer-autotune disable-cascade-attn use-fp64-gumbel engram-config=
    enable-flash-late-interaction structured-outputs-config.backend= attention-config.backend=
    attention-config.backend_per_kind= attention-config.minimax_m3_msa_decode_backend=
    attention-config.flash_attn_version= attention-config.flash_attn_max_num_splits_for_cuda_graph=
    attention-config.tokenspeed_mla_min_split_kv= attention-config.tq_max_kv_splits_for_cuda_graph=
    attention-config.use_trtllm_attention= attention-config.disable_flashinfer_q_quantization=
    attention-config.mla_prefill_backend= attention-config.indexer_sparse_logits= attention-config.hisparse_config=
    attention-config.sparse_mla_force_mqa= attention-config.sparse_mla_prefill_workspace_factor=
    attention-config.flex_attn_block_m= attention-config.flex_attn_block_n= attention-config.flex_attn_q_block_size=
    attention-config.flex_attn_kv_block_size=""",
    # Scheduling.
    """async-scheduling max-num-scheduled-tokens= max-num-active-seqs= long-prefill-token-threshold=
    long-prefill-token-threshold-adaptive scheduler-reserve-full-isl watermark= prefill-schedule-interval=
    stream-interval= disable-chunked-mm-input""",
    # The cache and memory. Recurrent states are float32 here, which is the finest that vLLM offers.
    """prefix-caching-hash-algo= prefix-cache-retention-interval= prefix-match-unit= kv-cache-dtype-skip-layers=...
    kv-sharing-fast-prefill swa-bounded-replay disable-hybrid-kv-cache-manager mamba-cache-dtype=
    mamba-ssm-cache-dtype= mamba-block-size= mamba-cache-mode= enable-mamba-shared-prefix-checkpoint
    enable-mamba-cache-stochastic-rounding mamba-cache-philox-rounds= use-replayssm replayssm-buffer-len=
    kv-offloading-backend= offload-backend= cpu-offload-params=... offload-num-in-group=
    offload-prefetch-step= offload-params=... enable-cumem-allocator enable-nccl-comm-suspend
    sleep-mode-offload-cudagraph sleep-preserve-parameter-names=...""",
    # Processes, and how they communicate.
    """api-server-count= renderer-num-workers= disable-custom-all-reduce cpu-distributed-timeout-seconds=
    decode-context-parallel-size= prefill-context-parallel-size=
    dcp-comm-backend= dcp-q-replicate dcp-kv-cache-interleave-size= cp-kv-cache-interleave-size= enable-hc-sp
    enable-batch-sharded-sampling enable-ep-weight-filter all2all-backend= enable-dbo ubatch-size=
    dbo-decode-token-threshold= dbo-prefill-token-threshold= enable-shm-tensor-arena enable-eplb eplb-config=
    expert-placement-strategy= elastic-ep-max-dp-size= fault-tolerance-config= data-parallel-address=
    data-parallel-rpc-port= data-parallel-backend= data-parallel-supervisor-port= dp-sync-interval=
    dp-supervisor-probe-interval-s= dp-supervisor-probe-timeout-s= dp-supervisor-probe-failure-threshold=
    disable-nccl-for-dp-synchronization fail-on-environ-validation""",
    # Loading.
    """safetensors-load-strategy= safetensors-prefetch-num-threads= safetensors-prefetch-block-size=
    model-loader-extra-config= ignore-patterns=... use-tqdm-on-load pt-load-map-location=
    max-parallel-loading-workers= allow-deprecated-quantization""",
    # Media.
    """mm-processor-cache-gb= mm-processor-cache-type= mm-hasher-algorithm= mm-shm-cache-max-object-size-mb=
    mm-encoder-tp-mode= mm-encoder-attn-backend= mm-encoder-fp8-scale-path= mm-encoder-fp8-scale-save-path=
    mm-encoder-fp8-scale-save-margin= mm-tensor-ipc= mm-processor-device= mm-ipc-gpu-memory-gb= mm-device-do-normalize
    skip-mm-profiling interleave-mm-strings ec-manager-config= video-pruning-method= media-io-kwargs.video=
    media-io-kwargs.audio= limit-mm-per-prompt.vision_chunk=""",
    # Adapters.
    "lora-dtype= fully-sharded-loras specialize-active-lora enable-mixed-moe-lora-format max-lora-cls-labels=",
    # Drafts, which change no token however they are made.
    """speculative-config.enforce_eager= speculative-config.draft_tensor_parallel_size=
    speculative-config.quantization= speculative-config.moe_backend= speculative-config.attention_backend=
    speculative-config.kv_cache_dtype= speculative-config.max_model_len= speculative-config.code_revision=
    speculative-config.index_share_for_mtp_iteration= speculative-config.disable_padded_drafter_batch=
    speculative-config.disable_eagle_block_drop= speculative-config.use_local_argmax_reduction=
    speculative-config.use_heterogeneous_vocab= speculative-config.parallel_drafting=
    speculative-config.num_speculative_tokens_per_batch_size= speculative-config.draft_load_config=
    speculative-config.enable_adaptive_verification= speculative-config.draft_sample_method=
    speculative-config.disable_by_batch_size=""",
    # Logs, traces and extra metrics.
    """uvicorn-log-level= disable-uvicorn-access-log disable-access-log-for-endpoints= log-config-file= max-log-len=
    logging-config.configure_logging= logging-config.pylogging_config_file= enable-log-outputs enable-log-deltas
    aggregate-engine-logging enable-logging-iteration-details collect-detailed-traces=... kv-cache-metrics
    kv-cache-metrics-sample= cudagraph-metrics enable-mfu-metrics show-hidden-metrics-for-version=
    enable-layerwise-nvtx-tracing ray-workers-use-nsight jit-monitor-mode= jit-monitor-verbose""",
    # The HTTP server. The authorities matter only with --ssl-cert-reqs, and Cohere's flags only on its route.
    """h11-max-incomplete-event-size= h11-max-header-count= enable-offline-docs ssl-ca-certs= fingerprint-value=
    cohere-is-reasoning-model cohere-format=""",
    # Those that vLLM has dropped, and that many command lines still have.
    """disable-log-requests swap-space= guided-decoding-backend= max-seq-len-to-capture= num-scheduler-steps=
    use-v2-block-manager disable-frontend-multiprocessing enable-reasoning disable-mm-preprocessor-cache
    cuda-graph-sizes=... calculate-kv-scales max-num-partial-prefills= max-long-partial-prefills= preemption-mode=""",
)

# By cause. The values after `=` change nothing, and are taken; so are an empty value, and a switch that is off.
_REFUSED = {
    "Tercet cannot run code that is written for vLLM": """logits-processors=... middleware= scheduler-cls=
        worker-cls=auto worker-extension-cls= model-class-overrides= model-impl=auto|vllm|transformers""",
    "Tercet has no sleep mode": "enable-sleep-mode",
    "use --role for prefill and decode workers, and --kv-cache-dir for a shared cache": "kv-transfer-config=",
    "workers tell only gateways what they have cached": "kv-events-config=",
    "every worker runs its own encoders": "ec-transfer-config= mm-encoder-only",
    "Tercet does not take new weights while it runs": "weight-transfer-config=",
    "only experts can stay in main memory, with --cpu-experts": "cpu-offload-gb=0 offload-group-size=0",
    "on each other machine, start `tercet worker` behind one gateway": """data-parallel-rank= data-parallel-start-rank=0
        data-parallel-hybrid-lb data-parallel-external-lb data-parallel-multi-port-external-lb enable-elastic-ep
        enable-fault-tolerance distributed-executor-backend=mp|uni|ray""",
    "set CUDA_VISIBLE_DEVICES": "device-ids=",
    "use --kernels": "device=auto",
    "use --runner and --convert": "task=auto",
    "use --pooler-config": "override-pooler-config=",
    "use --hf-overrides": "hf-config-path= rope-scaling= rope-theta=",
    "Tercet reads config.json": "config-format=auto|hf|mistral",
    "Tercet does not serve without a tokenizer": "tokens-only skip-tokenizer-init",
    "Tercet attends as the model was trained to": "disable-sliding-window attention-config.use_non_causal=false",
    "Tercet rounds only weights, with --quantization": """quantization-config= mm-encoder-attn-dtype=
        attention-config.indexer_kv_dtype=auto|bf16 attention-config.use_prefill_query_quantization=false""",
    "Tercet runs no diffusion models": "diffusion-config=",
    "Tercet does not watermark text": "watermark-config=",
    "Tercet keeps a draft only if the model would have drawn it": """speculative-config.synthetic_acceptance_rates=
        speculative-config.synthetic_acceptance_length= speculative-config.rejection_sample_method=standard|block""",
    "Tercet gives the model's own logprobs": "logprobs-mode=raw_logprobs",
    "Tercet's replies have no such field": """enable-return-routed-experts return-sampling-mask
        enable-per-request-metrics per-request-spec-decode-metrics=none aux-output-config=""",
    "Tercet takes no such input": "enable-trace-replay enable-mm-embeds media-io-kwargs.image=",
    "a video keeps all its rows": "video-pruning-rate=0",
    "requests may always set mm_processor_kwargs": "no-trust-request-mm-kwargs",
    "an adapter applies whole, to the language model, when a request names it": """lora-target-modules=...
        default-mm-loras= enable-tower-connector-lora enable-moe-shared-loras""",
    "set the field of that name in each request": """return-tokens-as-token-ids
        structured-outputs-config.disable_any_whitespace=false""",
    "set additionalProperties in each schema": "structured-outputs-config.disable_additional_properties=false",
    "a constraint applies to the answer, after the reasoning": "structured-outputs-config.enable_in_reasoning=false",
    "reasoning starts and ends with the model's own markers": """reasoning-config.reasoning_start_str=<think>
        reasoning-config.reasoning_end_str=</think>""",
    "set `strict` on each tool": "tool-strict-level=auto",
    "Tercet has no built-in tools": "tool-server=",
    "Tercet's replies always have their own value there": "response-role=assistant fingerprint-mode=full|hash",
    "set --default-chat-template-kwargs, or the effort in each request": "anthropic-disabled-thinking-effort=auto",
    "the histograms have vLLM's default buckets": "custom-histogram-buckets=",
    "Tercet has no routes for a profiler": "profiler-config=",
    "clients reach Tercet by HTTP, at --host and --port": "uds= grpc grpc-port=",
    "leave that to a proxy in front of Tercet": """allow-credentials allowed-methods=["*"] allowed-headers=["*"]
        ssl-cert-reqs=0 ssl-ciphers= enable-ssl-refresh disable-fastapi-docs""",
}

# `vllm_translation` has a rule for each of these.
_TRANSLATED = """language-model-only hf-token= data-parallel-size-local= tokenizer-revision= code-revision=
    tool-parser-plugin= reasoning-parser-plugin="""

MOVED = {
    "spec_method": "speculative_config.method",
    "spec_model": "speculative_config.model",
    "spec_tokens": "speculative_config.num_speculative_tokens",
    "reasoning_config.reasoning_parser": "reasoning_parser",
    "structured_outputs_config.reasoning_parser": "reasoning_parser",
    "structured_outputs_config.reasoning_parser_plugin": "reasoning_parser_plugin",
    "logging_config.log_level": "log_level",
    "logging_config.formatter": "log_format",
}
"""Flags and keys that say what another does."""

ALIASES = {
    "device_memory_utilization": "gpu_memory_utilization",
    "tool_call_parser_plugin": "tool_parser_plugin",  # as one of vLLM's recipes spells it
    # vLLM takes any unambiguous start of a flag. These are the ones in common use.
    "tensor_parallel": "tensor_parallel_size",
    "pipeline_parallel": "pipeline_parallel_size",
    "kv_cache_memory": "kv_cache_memory_bytes",
}

SHORT = {
    "quantization": "-q",
    "tensor_parallel_size": "-tp",
    "pipeline_parallel_size": "-pp",
    "data_parallel_size": "-dp",
    "enable_expert_parallel": "-ep",
    "nnodes": "-n",
    "node_rank": "-r",
    "speculative_config": "-sc",
    "compilation_config": "-cc",
    "attention_config": "-ac",
    "diffusion_config": "-dc",
    "optimization_level": "-O",
    "api_server_count": "-asc",
    "decode_context_parallel_size": "-dcp",
    "prefill_context_parallel_size": "-pcp",
    "data_parallel_rank": "-dpn",
    "data_parallel_start_rank": "-dpr",
    "data_parallel_size_local": "-dpl",
    "data_parallel_address": "-dpa",
    "data_parallel_rpc_port": "-dpp",
    "data_parallel_backend": "-dpb",
    "data_parallel_hybrid_lb": "-dph",
    "data_parallel_external_lb": "-dpe",
    "data_parallel_multi_port_external_lb": "-dpm",
}

# The rest is about vLLM's values for flags that Tercet has.

SYNONYMS = {
    "log_level": {"critical": "error", "notset": "debug"},
    "kv_cache_dtype": {"fp8_e4m3": "fp8"},
    "quantization": {
        "auto_awq": "awq",
        "auto_gptq": "gptq",
        "inc": "auto-round",
        "gpt_oss_mxfp4": "mxfp4",
        "deepseek_v4_fp8": "fp8",
    },
    "reasoning_parser": {"super_v3": "nemotron_v3"},  # the plugin that comes with Nemotron 3 Super
}

IGNORED_VALUES = {
    "load_format": ("hf", "mistral", "fastsafetensors", "instanttensor", "runai_streamer"),
    "quantization": ("moe_wna16",),  # a kernel for a checkpoint in AWQ or GPTQ
    "kv_cache_dtype": ("float16", "bfloat16"),
    "tokenizer_mode": ("slow",),
    "tool_call_parser": ("llama_nemotron_json",),  # a plugin, for a format that the template shows
}
"""The flag keeps its default."""

FP8_CACHE_FLAGS = {
    "calculate_kv_scales": "Tercet takes the scales from the checkpoint, or else 1",
    "kv_cache_dtype_skip_layers": "Tercet holds every layer's cache in one format",
}
"""With a 16-bit cache they have no effect, and with one in FP8 they are refused."""

IGNORED_DRAFT_METHODS = ("eagle", "medusa", "mlp_speculator", "suffix", "dflash", "dspark", "custom_class")
"""Speculation changes no token, so where Tercet lacks the method it does as without --speculative-config."""

TOKENIZER_MODES_IN_CODE = ("deepseek_v32", "deepseek_v4", "deepseek_v41", "inkling", "kimi_k3", "kimi_audio", "cohere")
"""Under these, vLLM builds prompts with code of its own, whatever template the model has."""


class Flag(NamedTuple):
    arity: Arity
    refusal: str = ""  # the cause, if only `harmless` values are taken
    harmless: tuple[str, ...] = ()


def _read(table: str, refusal: str = "") -> dict[str, Flag]:
    flags = {}
    for entry in table.split():
        spelling, takes_value, values = entry.partition("=")
        name = spelling.removeprefix("no-").replace("-", "_")
        if not takes_value:
            flags[name] = Flag("switch", refusal, ("true" if spelling.startswith("no-") else "false",))
        elif values == "...":
            flags[name] = Flag("list", refusal)
        else:
            flags[name] = Flag("value", refusal, tuple(filter(None, values.split("|"))))
    return flags


IGNORED = _read(" ".join(_IGNORED))
REFUSED = {name: flag for cause, table in _REFUSED.items() for name, flag in _read(table, cause).items()}
FLAGS = IGNORED | REFUSED | _read(_TRANSLATED) | dict.fromkeys(MOVED, Flag("value"))
"""By name, with underscores. That of a key is `name.key`."""
ARITIES = {name.partition(".")[0]: flag.arity for name, flag in FLAGS.items()}
