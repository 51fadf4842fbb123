"""Every setting, once. Each field is a `--flag` and a `TERCET_*` variable; `tercet.cli.flags` makes the parser."""

import os
from pathlib import Path
from typing import Annotated, Any, Literal, Self, cast
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)
from pydantic_settings import BaseSettings, SettingsConfigDict

from tercet.runtime import keys, numa
from tercet.runtime.argument_types import parse_object, size, word_list
from tercet.runtime.engine_args import EngineArgs, parse_speculative_config
from tercet.runtime.errors import StartupError
from tercet.runtime.lifecycle import SUPERVISOR_PORT
from tercet.runtime.parser_names import ReasoningParser, ToolParser


def _parse_addresses(texts: list[str]) -> list[str]:
    addresses = [address.strip() for text in texts for address in text.split(",")]
    for address in addresses:
        parts = urlsplit(f"//{address}")
        if not parts.hostname or not parts.port or parts.path:
            raise ValueError(f"{address!r} is not host:port")
    return addresses


def _check_redis_url(url: str) -> str:
    if urlsplit(url).scheme not in ("redis", "rediss", "unix", "redis+sentinel", "rediss+sentinel"):
        raise ValueError("it must start with redis://, rediss://, redis+sentinel://, rediss+sentinel:// or unix://")
    return url


def _check_otlp_url(url: str) -> str:
    if (parts := urlsplit(url if "://" in url else f"//{url}")).scheme not in ("", "grpc", "http", "https"):
        raise ValueError("it must start with grpc://, http:// or https://")
    if not parts.hostname or parts.port == 0:
        raise ValueError("it names no host")
    return url


def _check_layer_counts(text: str) -> str:
    counts = [count.strip() for count in text.split(",")]
    if not all(count.isdecimal() and int(count) for count in counts):
        raise ValueError("it must be whole numbers above 0 between commas, such as 14,18")
    return ",".join(counts)


def _check_speculation(config: dict[str, Any]) -> dict[str, Any]:
    parse_speculative_config(config)
    return config


Quantization = Literal[
    "int8", "int4", "auto-round", "awq", "awq_marlin", "compressed-tensors", "fbgemm_fp8", "fp8", "gguf", "gptq",
    "gptq_marlin", "modelopt", "modelopt_fp4", "modelopt_mixed", "mxfp4",
]  # fmt: skip

_Words = Annotated[list[Annotated[str, Field(min_length=1)]], BeforeValidator(word_list)]
Addresses = Annotated[_Words, AfterValidator(_parse_addresses)]
_Object = Annotated[dict[str, Any], BeforeValidator(parse_object)]
_Host = Annotated[str, AfterValidator(lambda host: host.strip("[] "))]
_Size = Annotated[PositiveInt, BeforeValidator(size)]
_Key = Annotated[str, AfterValidator(keys.clean_key)]
_Lowercase = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)
_DTYPE_ALIASES = {"half": "float16", "float": "float32"}
MAX_STOP_STRINGS = 64
"""The ceiling of --max-stop-strings, since each is looked for after every token."""
SECURITY_FIELDS = frozenset(
    {"api_key", "tenants_file", "grpc_token", "ssl_certfile", "ssl_keyfile"}
    | {"grpc_certfile", "grpc_keyfile", "grpc_ca_file"}
)
"""Without one of these a service is less secure, so an empty value stops start-up. Any other counts as unset."""
_ALWAYS_ON = "Accepted for vLLM's sake; this is always on"


def _flag(default: Any, description: str, **rules: Any) -> Any:
    return Field(default, description=description, **rules)


def _vllm_switch(variable: str) -> bool:
    return os.environ.get(variable, "").lower() in ("1", "true")


class ServiceSettings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix="TERCET_", env_ignore_empty=True, enable_decoding=False, frozen=True, defer_build=True
    )

    host: _Host = _flag("127.0.0.1", "Address to listen on")
    port: int = _flag(8000, "Port to listen on", ge=1, le=65535)
    shutdown_timeout: NonNegativeFloat = _flag(30, "Seconds that requests get to finish after SIGTERM")
    log_level: Annotated[Literal["debug", "info", "warning", "error"], _Lowercase] = _flag("info", "Least level to log")
    log_format: Literal["auto", "text", "json"] = _flag("auto", "auto is text on a terminal, else JSON lines")
    log_error_stack: bool = _flag(False, "Log the traceback of refused requests too; failures always have theirs")
    otlp_traces_endpoint: Annotated[str, AfterValidator(_check_otlp_url)] | None = _flag(
        None, "Send traces here: over OTLP/HTTP if the URL has a path, else over OTLP/gRPC"
    )
    grpc_token: _Key | None = _flag(None, "A secret that gateways send and the other services demand", repr=False)
    allow_unauthenticated: bool = _flag(False, "Serve the network, under any host name, with no key or --grpc-token")


class RedisSettings(ServiceSettings):
    redis_url: Annotated[str, AfterValidator(_check_redis_url)] | None = _flag(
        None, "Redis for admission, load reports and stored responses; without it they are kept in memory", repr=False
    )
    redis_password: str | None = _flag(None, "Redis's password, where the URL has none", repr=False)
    redis_timeout: PositiveFloat = _flag(0.5, "Seconds without an answer after which Redis counts as down")


class GrpcServerSettings(ServiceSettings):
    """Of render and worker when they run alone."""

    http_port: int | None = _flag(None, "Serve /health, /live and /metrics on this port too", ge=1, le=65535)
    grpc_certfile: Path | None = _flag(None, "TLS certificate for the gRPC port")
    grpc_keyfile: Path | None = _flag(None, "Its private key")


class ModelSettings(ServiceSettings):
    """What render and worker must agree on."""

    model: str = _flag(..., "A Hugging Face name, a folder or a GGUF file; owner/name:Q4_K_M picks a GGUF file")
    served_model_name: _Words = _flag([], "Names that requests may use, in place of MODEL; replies carry the first")
    revision: str | None = _flag(None, "Branch, tag or commit on Hugging Face")
    download_dir: Path | None = _flag(None, "Where to keep downloads, in place of the Hugging Face cache")
    tokenizer: str | None = _flag(None, "Take the tokenizer from this name or folder")
    trust_remote_code: bool = _flag(False, "Run code that comes with the model")
    hf_overrides: _Object = _flag({}, "JSON object of values that replace those in config.json")
    max_model_len: Annotated[
        _Size | None, BeforeValidator(lambda value: None if str(value).lower() in ("auto", "-1") else value)
    ] = _flag(None, "Most tokens in a prompt and its reply; by default the model's, or what the cache holds")
    runner: Literal["auto", "generate", "pooling"] = _flag("auto", "What the model is used for; auto goes by its files")
    convert: Literal["auto", "none", "embed", "classify"] = _flag("auto", "Serve a language model for a pooling task")
    pooler_config: _Object = _flag({}, "JSON object of pooling settings that replace the model's own")
    limit_mm_per_prompt: _Object = _flag(
        {}, 'Most items of a kind in a prompt, by default {"image": 16, "video": 4, "audio": 16}; 0 turns a kind off'
    )

    @property
    def names(self) -> list[str]:
        return self.served_model_name or [self.model]


class MediaFileSettings(ServiceSettings):
    """What a gateway and render both check."""

    max_media_bytes: _Size = _flag(
        100 << 20, "Largest upload, and largest audio or video file that is fetched", le=240 << 20
    )


class RenderSettings(ModelSettings, MediaFileSettings):
    tokenizer_mode: Literal["auto", "hf", "mistral"] = _flag("auto", "Which library tokenizes")
    chat_template: str | None = _flag(None, "A Jinja or JSON file, or the template itself, in place of the model's")
    chat_template_content_format: Literal["auto", "string", "openai"] = _flag(
        "auto", "Give the template a message's parts joined by newlines (string) or as a list (openai)"
    )
    default_chat_template_kwargs: _Object = _flag({}, "JSON object of template variables; a request's own win")
    trust_request_chat_template: bool = _flag(False, "Let a request bring its own template")
    trust_control_tokens: bool = _flag(False, "Let text in messages become control tokens, as vLLM does")
    tool_call_parser: ToolParser | None = _flag(
        None, "One of vLLM's names for a format of calls; by default the chat template's own"
    )
    enable_auto_tool_choice: bool = _flag(False, _ALWAYS_ON)
    exclude_tools_when_tool_choice_none: bool = _flag(
        False, 'Leave tools out of the prompt under `tool_choice: "none"`'
    )
    reasoning_parser: ReasoningParser | None = _flag(
        None, "One of vLLM's names for a format of reasoning; by default the chat template's own"
    )
    generation_config: str = _flag("auto", "Sampling defaults: the model's (auto), none (vllm), or a folder's")
    override_generation_config: _Object = _flag({}, "JSON object of sampling defaults that replace those")
    io_processor_plugin: str | None = _flag(None, "The plugin that takes `data` on /pooling; by default the model's")
    allowed_media_domains: _Words = _flag([], "Hosts that media may be fetched from; without any, only data: URLs")
    allowed_local_media_path: Path | None = _flag(None, "A folder that file: URLs may name media in")
    mm_processor_kwargs: _Object = _flag(
        {}, "JSON object of the processors' resizing and sampling keys; a request's win"
    )
    max_image_bytes: _Size = _flag(20 << 20, "Largest image file")
    max_image_pixels: _Size = _flag(64 << 20, "Most pixels in an image or a video's frame, before it is resized")
    max_video_frames: PositiveInt = _flag(768, "Most frames that are taken from a video")
    max_video_pixels: _Size = _flag(8 << 30, "Most pixels that are decoded to reach a request's video frames")
    max_audio_seconds: PositiveInt = _flag(6 * 3600, "Longest recording that is transcribed")


class WorkerSettings(ModelSettings, RedisSettings):
    kernels: Literal["auto", "triton", "cpu", "reference"] = _flag(
        EngineArgs.kernels, "Back end; auto is triton on a GPU, else cpu"
    )
    amx: Literal["auto", "bfloat16", "off"] = _flag(
        EngineArgs.amx,
        "Use of Intel's AMX tiles: auto is for integer weights; bfloat16 adds such weights, and changes the last bits",
    )
    deterministic: bool = Field(
        default_factory=lambda: _vllm_switch("VLLM_BATCH_INVARIANT"),
        description="On a GPU, give up speed so that answers do not depend on the batch; or set VLLM_BATCH_INVARIANT",
    )
    dtype: Annotated[
        Literal["auto", "bfloat16", "float16", "float32"],
        BeforeValidator(lambda name: _DTYPE_ALIASES.get(str(name), name)),
    ] = _flag(EngineArgs.dtype, "Number format of the weights; auto is the checkpoint's")
    quantization: Quantization | None = _flag(
        EngineArgs.quantization, "int8 or int4 rounds the weights as they load; a checkpoint's own format needs no flag"
    )
    kv_cache_dtype: Literal["auto", "fp8"] = _flag(
        EngineArgs.kv_cache_dtype, "Number format of the cache: auto is float16 on cpu, else the weights'; fp8 is E4M3"
    )
    load_format: Literal["auto", "safetensors", "gguf", "dummy"] = _flag(
        EngineArgs.load_format, "Where weights come from; dummy is random, for benchmarks"
    )
    num_threads: PositiveInt | None = _flag(
        EngineArgs.num_threads, "Compute threads; by default one for each core that is available"
    )
    enforce_eager: bool = _flag(
        EngineArgs.enforce_eager, "Run a step operation by operation, rather than replaying a recording or a CUDA graph"
    )
    max_num_seqs: PositiveInt = _flag(EngineArgs.max_num_seqs, "Most sequences in one step")
    max_num_batched_tokens: _Size | None = _flag(
        EngineArgs.max_num_batched_tokens,
        "Most tokens in one step; by default 8192 on a GPU, and on a CPU 512, or fewer while streams are running",
    )
    enable_chunked_prefill: bool = _flag(EngineArgs.enable_chunked_prefill, "Spread a long prompt over several steps")
    enable_prefix_caching: bool = _flag(EngineArgs.enable_prefix_caching, "Reuse the cache of prompts that start alike")
    scheduling_policy: Literal["fcfs", "priority"] = _flag(
        EngineArgs.scheduling_policy, "Order of service; fcfs ignores `priority`"
    )
    block_size: PositiveInt = _flag(EngineArgs.block_size, "Tokens in a cache block; a multiple of 16 on cpu")
    gpu_memory_utilization: float = _flag(
        EngineArgs.gpu_memory_utilization, "Most of the device's memory for weights and cache", gt=0, le=1
    )
    kv_cache_memory_bytes: _Size | None = _flag(
        EngineArgs.kv_cache_memory_bytes, "Size of the cache; by default up to 4G on a CPU"
    )
    num_gpu_blocks_override: PositiveInt | None = _flag(
        EngineArgs.num_gpu_blocks_override, "Blocks in the cache, on any device; that many for each cache group"
    )
    kv_offloading_size: NonNegativeFloat = _flag(
        0, "GiB of main memory that keep blocks after the cache drops them", le=1e5
    )
    kv_cache_dir: Path | None = _flag(None, "A folder that keeps blocks across restarts; workers may share it")
    kv_cache_dir_size: _Size = _flag(32 << 30, "Most bytes of blocks in that folder", ge=1 << 20)
    role: Literal["both", "prefill", "decode"] = _flag(
        "both", "A decode worker has prefill workers read its long prompts; both reads its own"
    )
    kv_transfer: Literal["auto", "nixl", "grpc", "off"] = _flag(
        "auto", "How blocks pass between workers; auto is nixl if it is installed and there is a --role and no TLS"
    )
    tensor_parallel_size: PositiveInt | None = _flag(
        None, "Devices, or CPU processes, that share each layer; by default 1, or on a CPU up to one for each NUMA node"
    )
    numa_bind: bool = _flag(
        True, "On a CPU with several NUMA nodes, choose the ranks to suit them and bind each to its own"
    )
    numa_bind_nodes: Annotated[list[NonNegativeInt], BeforeValidator(numa.node_numbers)] = _flag(
        [], "The NUMA node of each rank on this machine, such as 0 0 1 1"
    )
    numa_bind_cpus: Annotated[list[str], BeforeValidator(numa.cpu_lists)] = _flag(
        [], "The CPUs of each rank on this machine, such as 0-31 32-63; by default VLLM_CPU_OMP_THREADS_BIND"
    )
    enable_expert_parallel: bool = _flag(
        EngineArgs.enable_expert_parallel, "Give each tensor-parallel rank whole experts, rather than a slice of each"
    )
    cpu_experts: bool = _flag(
        EngineArgs.cpu_experts, "Keep the routed experts in main memory and run them on the CPU, beside the GPU"
    )
    pipeline_parallel_size: PositiveInt = _flag(
        EngineArgs.pipeline_parallel_size, "Stages, each with some of the layers and its own tensor-parallel ranks"
    )
    pipeline_layers: Annotated[str, AfterValidator(_check_layer_counts)] | None = Field(
        default_factory=lambda: os.environ.get("VLLM_PP_LAYER_PARTITION") or None,
        description="Layers of each stage, such as 14,18; by default VLLM_PP_LAYER_PARTITION, or an even split",
    )
    nnodes: PositiveInt = _flag(EngineArgs.nnodes, "Machines that share the stages, and together are one worker")
    node_rank: int = _flag(EngineArgs.node_rank, "Which of them this is; node 0 takes the requests", ge=0)
    master_addr: _Host = _flag("127.0.0.1", "Node 0's address, on which it listens for the other nodes")
    master_port: int = _flag(29501, "Its port for them", ge=1, le=65535)
    headless: bool = _flag(False, "Take no requests; a --node-rank above 0 implies it")
    distributed_timeout_seconds: float = _flag(600, "Seconds that a node waits for the others to join", gt=0, le=10**6)
    data_parallel_size: int = _flag(1, "The same as --num-workers, which only `tercet serve` has", ge=1, le=1)
    enable_prompt_embeds: bool = _flag(False, "Take `prompt_embeds` in requests")
    enable_lora: bool = _flag(EngineArgs.enable_lora, "Make room for LoRA adapters; the next two flags imply it")
    lora_modules: _Words = _flag([], "Adapters to serve, each as name=path, where a path is a folder or a hub name")
    lora_dir: Path | None = _flag(
        None, "A folder that the model's workers share, for adapters loaded at run time and their manifest"
    )
    allow_runtime_lora_updating: bool = Field(
        default_factory=lambda: _vllm_switch("VLLM_ALLOW_RUNTIME_LORA_UPDATING"),
        description="Let clients load and unload adapters in --lora-dir; or set VLLM_ALLOW_RUNTIME_LORA_UPDATING",
    )
    max_loras: PositiveInt = _flag(EngineArgs.max_loras, "Most adapters in one step")
    max_cpu_loras: PositiveInt = _flag(256, "Most adapters that are loaded, each held in main memory")
    max_lora_rank: PositiveInt = _flag(EngineArgs.max_lora_rank, "Highest rank of an adapter")
    speculative_config: Annotated[_Object, AfterValidator(_check_speculation)] = _flag(
        {}, "JSON object that says how to guess tokens ahead; by default prompt lookup, on the cpu kernels"
    )
    step_timeout: PositiveFloat = _flag(60, "Seconds without a step after which the engine counts as stuck")
    disable_log_stats: bool = _flag(False, "Do not log throughput and load every ten seconds")

    @property
    def block_copy_flags(self) -> list[str]:
        """Those given that need blocks to be copied out of the cache and into it."""
        flags = {"--kv-offloading-size": self.kv_offloading_size, "--kv-cache-dir": self.kv_cache_dir}
        flags = {**flags, f"--role {self.role}": self.role != "both", "--kv-transfer nixl": self.kv_transfer == "nixl"}
        return [flag for flag, is_given in flags.items() if is_given]

    @model_validator(mode="before")
    @classmethod
    def _read_vllm_binding(cls, values: dict[str, Any]) -> dict[str, Any]:
        text = os.environ.get("VLLM_CPU_OMP_THREADS_BIND", "").strip().lower()
        if text in ("", "auto") or any(name.startswith("numa_bind") for name in values):
            return values
        if text in ("nobind", "all"):  # the second is its older name
            return values | {"numa_bind": False}
        try:
            return values | {"numa_bind_cpus": numa.cpu_lists(text)}
        except ValueError:
            advice = "it must be auto, nobind, or the CPUs of each rank, such as 0-31|32-63"
            raise StartupError(f"VLLM_CPU_OMP_THREADS_BIND is refused: {advice}.") from None

    @model_validator(mode="after")
    def _check_binding(self) -> Self:
        if not self.numa_bind and (self.numa_bind_nodes or self.numa_bind_cpus):
            flag = "--numa-bind-nodes" if self.numa_bind_nodes else "--numa-bind-cpus"
            raise StartupError(f"{flag} cannot go with --no-numa-bind; drop one of the two.")
        return self

    @model_validator(mode="after")
    def _check_block_copies(self) -> Self:
        if self.role != "both" and self.kv_transfer == "off":
            raise StartupError(f"--role {self.role} cannot go with --kv-transfer off; drop one of the two.")
        if (flags := self.block_copy_flags) and not self.enable_prefix_caching:
            raise StartupError(f"{flags[0]} needs the prefix cache; drop it, or --no-enable-prefix-caching.")
        if flags and self.nnodes > 1:
            raise StartupError(f"{flags[0]} needs all of a worker's ranks on one machine; drop it, or --nnodes.")
        return self

    @model_validator(mode="after")
    def _check_pipeline(self) -> Self:
        stages, nodes = self.pipeline_parallel_size, self.nnodes
        if stages % nodes:
            raise StartupError(
                f"With --nnodes {nodes}, set --pipeline-parallel-size to {nodes} or a multiple of it; "
                "tensor parallelism stays within a node."
            )
        if self.node_rank >= nodes:
            raise StartupError(f"--node-rank counts from 0, so it must be below --nnodes, which is {nodes}.")
        if self.headless and not self.node_rank:
            raise StartupError("--headless is for the nodes after the first; give --node-rank, or drop it.")
        if stages > 1 and (speculation := parse_speculative_config(self.speculative_config)) and speculation.model:
            raise StartupError("A draft model cannot go with --pipeline-parallel-size; use the method ngram.")
        applies = stages > 1 or "pipeline_layers" in self.model_fields_set  # the variable may be for another model
        if applies and self.pipeline_layers and (counts := self.pipeline_layers.count(",") + 1) != stages:
            raise StartupError(
                f"--pipeline-layers (or VLLM_PP_LAYER_PARTITION) names {counts} stages; "
                f"make that --pipeline-parallel-size, which is {stages}."
            )
        return self


class HttpSettings(RedisSettings, MediaFileSettings):
    api_key: Annotated[list[_Key], BeforeValidator(keys.key_list)] = Field(
        default_factory=lambda: [os.environ["VLLM_API_KEY"]] if "VLLM_API_KEY" in os.environ else [],
        description="Keys that clients may send as `Authorization: Bearer` or `X-Api-Key`; by default VLLM_API_KEY",
        repr=False,
    )
    tenants_file: Path | None = _flag(None, "YAML file of tenants, with their keys and limits; changes apply at once")
    redis_fail_closed: bool = _flag(False, "Refuse requests while Redis is down, rather than apply local limits")
    allowed_origins: _Words = _flag([], "Origins that browsers may call from (CORS)")
    root_path: str = _flag("", "Path prefix under which a proxy serves the gateway")
    ssl_keyfile: Path | None = _flag(None, "TLS private key")
    ssl_certfile: Path | None = _flag(None, "TLS certificate")
    max_body_bytes: _Size = _flag(8 << 20, "Largest request body", le=64 << 20)
    max_logprobs: int = _flag(20, "Most alternatives for each token; -1 allows the whole vocabulary", ge=-1)
    max_stop_strings: PositiveInt = Field(
        default_factory=lambda: cast(int, os.environ.get("VLLM_MAX_STOP_STRINGS") or 4),  # defaults are validated too
        description=f"Most strings in `stop`, up to {MAX_STOP_STRINGS}; by default VLLM_MAX_STOP_STRINGS, or 4",
        le=MAX_STOP_STRINGS,
    )
    max_num_queued_reqs: _Size = _flag(32768, "Most unfinished sequences for each model")
    max_num_queued_tokens: _Size = _flag(16 << 20, "Refuse requests while a model has this many tokens to prefill")
    store_ttl: NonNegativeFloat = _flag(
        7 * 86400, "Seconds for which responses, files and batches are kept; 0 stores none", le=10 * 365 * 86400
    )
    max_stored_bytes: _Size = _flag(1 << 30, "Most bytes of responses, files and batches")
    max_stored_bytes_per_tenant: _Size = _flag(512 << 20, "Most of those for one tenant, or one key of --api-key")
    usage_file: str | None = _flag(
        None, "SQLite file that keeps usage where there is no Redis, or off; `tercet serve` has one by default"
    )
    usage_retention_days: int = _flag(400, "Days for which usage is kept", ge=31, le=3660)
    takeover_timeout: float = _flag(
        10, "Seconds of silence after which another gateway takes this one's jobs", ge=0.5, le=3600
    )
    max_batch_concurrency: PositiveInt = _flag(32, "Lines of batches that a gateway runs at once", le=1024)
    seed: int | None = _flag(None, "Make the seeds picked for requests that have none repeat from start to start")
    worker_timeout: float = _flag(10, "Seconds of silence after which a worker counts as dead", ge=2)
    failover_timeout: NonNegativeFloat = _flag(60, "Seconds that an admitted request waits while no worker can take it")
    max_failovers: int = _flag(2, "Times that a request moves on from a worker that died or froze under it", ge=0)
    routing: Literal["cache-aware", "round-robin"] = _flag("cache-aware", "How a request's worker is chosen")
    max_tracked_turns: _Size = _flag(100_000, "Latest turns of conversations whose versions are remembered")
    remote_prefill_tokens: _Size = _flag(256, "Fewest uncached tokens for which a prompt goes to a prefill worker")
    shutdown_delay: NonNegativeFloat = _flag(0, "Seconds after SIGTERM in which /health fails but requests are taken")
    client_timeout: PositiveFloat = _flag(60, "Seconds after which a client that reads none of its reply is dropped")
    read_timeout: PositiveFloat = _flag(60, "Seconds that a client may fall silent in the middle of a request")
    keep_alive_timeout: PositiveInt = Field(
        default_factory=lambda: cast(int, os.environ.get("VLLM_HTTP_TIMEOUT_KEEP_ALIVE") or 620),
        description="Seconds that an idle connection stays open; by default VLLM_HTTP_TIMEOUT_KEEP_ALIVE, or 620",
    )
    metrics_port: int | None = _flag(
        None, "Serve /metrics in plain HTTP on this port too, with the tenants' series and no key", ge=1, le=65535
    )
    sse_keep_alive_interval: NonNegativeFloat = _flag(
        0, "Seconds of silence before a stream gets a comment; 0 is never"
    )
    enable_force_include_usage: bool = _flag(False, "Put usage on every chunk of every stream")
    enable_log_requests: bool = _flag(False, "Log each request's parameters and outcome, and at debug level its prompt")
    max_tokenize_tokens: _Size | None = _flag(
        None, "Most tokens in /tokenize and /detokenize; by default twice the context, and at least 131,072"
    )
    enable_tokenizer_info_endpoint: bool = _flag(False, "Serve /tokenizer_info, which shows the chat template")
    disable_playground: bool = _flag(False, "Do not serve the page at /")
    enable_scale_out: bool = _flag(False, _ALWAYS_ON)
    enable_prompt_tokens_details: bool = _flag(False, _ALWAYS_ON)
    enable_request_id_headers: bool = _flag(False, _ALWAYS_ON)
    enable_server_load_tracking: bool = _flag(False, _ALWAYS_ON)


class GrpcClientSettings(ServiceSettings):
    """Of a gateway, and of a worker, which fetches blocks from others."""

    grpc_ca_file: Path | None = _flag(None, "Reach render services and workers over TLS, trusting these authorities")
    grpc_server_name: str | None = _flag(None, "The name in their certificates; by default each address's host")


class GatewaySettings(HttpSettings, GrpcClientSettings):
    render: Addresses = _flag([], "Render services, as host:port; a host may resolve to many")
    workers: Addresses = _flag([], "Workers, as host:port; a host may resolve to many")
    expected_models: _Words = _flag([], "Names that get a 503, not a 404, while no service has announced them")
    fleet_file: Path | None = _flag(None, "YAML file of versions' weights, and more addresses; changes apply at once")

    @model_validator(mode="after")
    def _check_addresses(self) -> Self:
        if not (self.render or self.fleet_file or os.environ.get(SUPERVISOR_PORT)):
            raise StartupError("--render is required, unless --fleet-file lists the render services.")
        return self


class RenderServerSettings(RenderSettings, GrpcServerSettings):
    pass


class WorkerServerSettings(WorkerSettings, GrpcServerSettings, GrpcClientSettings):
    pass


class ServeSettings(HttpSettings, RenderSettings, WorkerSettings):
    num_workers: PositiveInt = _flag(1, "Workers to start; they divide the cores, memory and GPUs among them")
    num_prefill_workers: int = _flag(0, "Prefill workers to start beside those, which then have the role decode", ge=0)
    other_models: _Words = _flag([], "More models to serve behind the same gateway")
    per_model: _Object = _flag({}, 'Flags for one model alone, as JSON: {"MODEL": {"max_model_len": 512}}')
    allow_model_updates: bool = _flag(False, "Let admins add, replace and remove models, and set versions' weights")

    @model_validator(mode="before")
    @classmethod
    def _replicas_as_workers(cls, values: dict[str, Any]) -> dict[str, Any]:
        if not (replicas := str(values.get("data_parallel_size"))).isdecimal() or int(replicas) < 2:
            return values
        if str(values.get("num_workers", 1)) not in ("1", replicas):
            raise StartupError("--data-parallel-size and --num-workers say the same thing; give one of the two.")
        return values | {"num_workers": replicas, "data_parallel_size": 1}

    @model_validator(mode="after")
    def _check_nodes(self) -> Self:
        if self.nnodes > 1 and self.num_workers > 1:
            raise StartupError("--nnodes makes one worker; drop --num-workers, and start more with `tercet worker`.")
        return self
