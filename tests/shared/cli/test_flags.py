"""Goes down Tercet's own flags. What the accepted ones do is tested in tests/e2e and tests/worker/engine."""

import os
import shlex
from pathlib import Path
from unittest import mock

import pytest

from tercet.cli import flags, main
from tercet.cli.serve import machine
from tercet.cli.serve.per_model import settings_per_model
from tercet.runtime import resources
from tercet.runtime.errors import StartupError
from tercet.runtime.settings import GatewaySettings, ServeSettings

ACCEPTED = {
    "--host 0.0.0.0": "0.0.0.0",
    "--port 9": 9,
    "--served-model-name a b": ["a", "b"],
    "--api-key k1 k2": ["k1", "k2"],
    "--api-key a --api-key b": ["a", "b"],
    """--api-key '["a", "k,2"]'""": ["a", "k,2"],
    "--host [::]": "::",
    "--host ''": "127.0.0.1",
    "--quantization None": None,
    "--allowed-local-media-path ''": None,
    "--kv-cache-memory-bytes 1t": 10**12,
    "--max-model-len 32.3k": 32300,
    "--max-model-len 4K": 4096,
    "--max-model-len 1.5k": 1500,
    "--max-model-len -1": None,
    "--dtype half": "float16",
    "--kv-cache-dtype auto": "auto",
    "--gpu-memory-utilization 0.5": 0.5,
    "--tensor-parallel-size 2": 2,
    "--enable-expert-parallel": True,
    "--cpu-experts": True,
    "--pipeline-parallel-size 2": 2,
    "--pipeline-layers '3, 5' -pp 2": "3,5",
    "--nnodes 2 -pp 4": 2,
    "--node-rank 1 -n 2 -pp 2": 1,
    "--headless -r 1 -n 2 -pp 2": True,
    "--master-addr [::1]": "::1",
    "--master-port 9": 9,
    "--distributed-timeout-seconds 5": 5,
    "--data-parallel-size 1": 1,
    "--max-num-seqs 3": 3,
    "--max_num_batched_tokens=64": 64,
    "--enable-prefix-caching": True,
    "--no-enable-prefix-caching": False,
    "--enable-chunked-prefill": True,
    "--no-enable-chunked-prefill": False,
    "--block-size 64": 64,
    "--scheduling-policy priority": "priority",
    "--max-num-queued-reqs 5": 5,
    "--max-num-queued-tokens 500": 500,
    "--enforce-eager": True,
    "--trust-remote-code": True,
    "--revision 123": "123",
    "--download-dir models": Path("models"),
    "--load-format safetensors": "safetensors",
    """--hf-overrides '{"rope_theta": 5}'""": {"rope_theta": 5},
    "--tokenizer org/other": "org/other",
    "--tokenizer-mode auto": "auto",
    "--generation-config vllm": "vllm",
    """--override-generation-config '{"top_k": 1}'""": {"top_k": 1},
    "--seed 0": 0,
    "--max-logprobs -1": -1,
    "--max-stop-strings 64": 64,
    "--runner generate": "generate",
    "--convert none": "none",
    "--runner pooling": "pooling",
    "--convert embed": "embed",
    """--pooler-config '{"pooling_type": "CLS"}'""": {"pooling_type": "CLS"},
    "--io-processor-plugin spans": "spans",
    "--enable-lora": True,
    "--lora-modules a=b c=d,e": ["a=b", "c=d,e"],
    "--max-loras 2": 2,
    "--max-lora-rank 8": 8,
    "--allowed-media-domains a.example": ["a.example"],
    "--allowed-local-media-path media": Path("media"),
    """--limit-mm-per-prompt '{"image": 2}'""": {"image": 2},
    "--enable-prompt-tokens-details": True,
    "--enable-force-include-usage": True,
    "--enable-request-id-headers": True,
    "--enable-server-load-tracking": True,
    "--sse-keep-alive-interval 15": 15,
    """--allowed-origins '["https://a.example", "*"]'""": ["https://a.example", "*"],
    "--quantization int8": "int8",
    "--root-path /llm": "/llm",
    "--ssl-keyfile key.pem": Path("key.pem"),
    "--ssl-certfile cert.pem": Path("cert.pem"),
    "--enable-log-requests": True,
    "--log-error-stack": True,
    "--disable-log-stats": True,
    "--shutdown-timeout 0": 0,
    "--max-tokenize-tokens 5": 5,
    "--enable-tokenizer-info-endpoint": True,
    "--enable-scale-out": True,
    "--enable-prompt-embeds": True,
    "--reasoning-parser qwen3": "qwen3",
    "--exclude-tools-when-tool-choice-none": True,
    "--tool-call-parser hermes": "hermes",
    "--enable-auto-tool-choice": True,
    "--trust-request-chat-template": True,
    "--tokenizer-mode mistral": "mistral",
    "--chat-template '{{ messages }}'": "{{ messages }}",
    "--chat-template-content-format openai": "openai",
    """--default-chat-template-kwargs '{"enable_thinking": false}'""": {"enable_thinking": False},
}
REFUSED = [
    "--quantization bitsandbytes",
    "--nnodes 2 -tp 2",
    "--nnodes 2 -pp 2 --num-workers 2",
    "--pipeline-parallel-size 2 --speculative-config.model org/draft",
    "--node-rank 1",
    "--headless",
    "--pipeline-layers 3,5",
    "--pipeline-layers 3,0 -pp 2",
    "--data-parallel-size 0",
    "--data-parallel-size 2 --num-workers 3",
    "--load-format bitsandbytes",
    "--otlp-traces-endpoint ftp://127.0.0.1:4317",
    # Mistakes.
    "--max-num-seq 4",
    "--max-num-seqs 0",
    "--max-stop-strings 65",
    "--port http",
    "--dtype int4",
    "--hf-overrides {oops",
    "--redis-url 127.0.0.1:6379",
]


def parse(line):
    return main.parse(["serve", "org/model", *shlex.split(line)])[1]


@pytest.mark.parametrize(("line", "value"), ACCEPTED.items())
def test_accepted(line, value):
    settings = parse(line)
    name = line.split()[0].partition("=")[0].removeprefix("--").removeprefix("no-").replace("-", "_")
    assert getattr(settings, name) == value
    # This is how `tercet serve` hands settings to its children.
    with mock.patch.dict(os.environ, flags.to_environment(settings.model_dump(mode="json")), clear=True):
        assert main.parse(["serve"])[1] == settings


@pytest.mark.parametrize("line", REFUSED)
def test_refused_by_name(line, capsys):
    with pytest.raises((SystemExit, StartupError)) as refusal:
        parse(line)
    assert line.split()[0] in capsys.readouterr().err + str(refusal.value)


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("--max-num-seq=4", "no flag --max-num-seq: try --max-num-seqs"),
        ("--gpu-mem 0.5", "try --gpu-memory-utilization"),
        ("--async-sheduling", "try --async-scheduling"),
        ("--compilaton-config.mode 3", "try --compilation-config"),
        ("--tool-call-parser hermez", "no such value; try hermes"),
        ("--disable-prefix-caching", "try --no-enable-prefix-caching"),
        ("--no-enable-prefix-cache", "try --no-enable-prefix-caching"),
        ("--nothing-like-it", "--help"),
        ("-q bitsandbytes", "should be .int8., .int4."),
        ("--limit-mm-per-prompt image=2", "must be a JSON object"),
        ("--hf-overrides.a", "needs a value"),
        ("--hf-overrides.a --port 1", "needs a value"),
        ("--hf-overrides.a 1 --hf-overrides {}", "--hf-overrides is given in two ways"),
        ("--port.a 1", "--port is refused"),
        ("--dtype.a 1", "--dtype is refused"),
        ("--model other", "MODEL is given in two ways"),
        ("--port 1 2", "'2' belongs to no flag"),
    ],
)
def test_a_refusal_says_what_to_do(line, said):
    with pytest.raises(StartupError, match=said):
        parse(line)


def test_vllms_other_spellings():
    line = "--model org/model --hf_overrides.rope_scaling.rope_type yarn --hf-overrides.rope_scaling.factor=4.0"
    settings = main.parse(["serve", *line.split()])[1]
    assert settings.model == "org/model"
    assert settings.hf_overrides == {"rope_scaling": {"rope_type": "yarn", "factor": 4.0}}


def test_a_key_of_a_json_flag_takes_a_size():
    assert parse("--hf-overrides.max_position_embeddings 128K").hf_overrides == {"max_position_embeddings": 131072}


@pytest.mark.parametrize(
    ("variable", "text", "name", "default", "value"),
    [
        ("VLLM_MAX_STOP_STRINGS", "9", "max_stop_strings", 4, 9),
        ("VLLM_HTTP_TIMEOUT_KEEP_ALIVE", "900", "keep_alive_timeout", 620, 900),
        ("VLLM_BATCH_INVARIANT", "1", "deterministic", False, True),
    ],
)
def test_vllms_variables(monkeypatch, variable, text, name, default, value):
    assert getattr(parse(""), name) == default
    monkeypatch.setenv(variable, text)
    assert getattr(parse(""), name) == value


def test_a_flag_wins_over_its_variable(monkeypatch):
    monkeypatch.setenv("TERCET_MAX_NUM_SEQS", "7")
    monkeypatch.setenv("VLLM_API_KEY", "secret")
    assert (parse("").max_num_seqs, parse("--max-num-seqs 9").max_num_seqs) == (7, 9)
    assert (parse("").api_key, parse("--api-key own").api_key) == (["secret"], ["own"])


def test_addresses(monkeypatch):
    monkeypatch.setenv("TERCET_WORKERS", "[::1]:3, pods:4")
    settings = main.parse(["gateway", "--render", "a:1,b:2"])[1]
    assert (settings.render, settings.workers) == (["a:1", "b:2"], ["[::1]:3", "pods:4"])
    with pytest.raises(StartupError, match=r"--render.*host:port"):
        main.parse(["gateway", "--render", "http://a:1"])


def test_every_flag_is_in_the_manual():
    manual = (Path(__file__).parents[3] / "docs/configuration.md").read_text()
    names = {*ServeSettings.model_fields, *GatewaySettings.model_fields}
    assert [name for name in names if f"`{flags.flag_name(name)}`" not in manual] == []


def test_a_container_limits_cores_and_memory(tmp_path):
    (tmp_path / "cpu.max").write_text("150000 100000\n")
    (tmp_path / "memory.max").write_text("1000000\n")
    assert (resources.cores(tmp_path), resources.memory_bytes(tmp_path)) == (1, 1000000)
    (tmp_path / "cpu.max").write_text("max 100000\n")
    assert resources.cores(tmp_path) == resources.cores(tmp_path / "absent")


@pytest.mark.parametrize(
    ("visible", "line", "expected"),
    [
        ("4,5,6,7", "--num-workers 2 -tp 2", [("4,5", 0.8), ("6,7", 0.8)]),
        ("0,1", "--num-workers 3", [("0", 0.4), ("1", 0.8), ("0", 0.4)]),
        ("", "--num-workers 2", [(None, 0.4)] * 2),
    ],
)
def test_workers_divide_the_gpus(monkeypatch, visible, line, expected):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    allocations = machine.divide_machine([parse(f"{line} --gpu-memory-utilization 0.8")], [10**9])
    assert [
        (own.get("CUDA_VISIBLE_DEVICES"), share["gpu_memory_utilization"]) for share, own in allocations
    ] == expected


@pytest.mark.parametrize(
    ("line", "busy", "expected"),
    [("", "0", "1"), ("-tp 2", "1", "0,2"), ("-tp 2", "02", "0,1"), ("--kernels cpu", "0", None)],
)
def test_a_model_that_is_added_takes_free_gpus_if_there_are_enough(monkeypatch, line, busy, expected):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1,2")
    [(_, environment)] = machine.divide_machine([parse(line)], [1], set(busy))
    assert environment.get("CUDA_VISIBLE_DEVICES") == expected


def test_a_models_own_flags_go_to_the_first_and_the_rest_to_all(monkeypatch):
    monkeypatch.setenv("TERCET_REVISION", "v2")
    line = """b c --max-model-len 99 --max-num-seqs 5 --per-model '{"c": {"max-model-len": "1K", "max_num_seqs": 7}}'"""
    found = [(one.model, one.revision, one.max_model_len, one.max_num_seqs) for one in settings_per_model(parse(line))]
    assert found == [("org/model", "v2", 99, 5), ("b", None, None, 5), ("c", None, 1024, 7)]


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("""b --per-model '{"c": {}}'""", "not among the models"),
        ("""b --per-model '{"b": 1}'""", "an object of flags"),
        ("""b --per-model '{"b": {"port": 1}}'""", "cannot set 'port'"),
        ("""b --per-model '{"b": {"dtype": "int3"}}'""", "^b: --dtype is refused"),
        ("b --served-model-name b", "Two models have the name b"),
    ],
)
def test_mistakes_with_several_models(line, said):
    with pytest.raises(StartupError, match=said):
        settings_per_model(parse(line))


def test_models_share_a_gpu_by_size(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    allocations = machine.divide_machine(
        settings_per_model(parse("b c --gpu-memory-utilization 0.88")), [10**10, 10**9, 5]
    )
    found = [(own["CUDA_VISIBLE_DEVICES"], round(share["gpu_memory_utilization"], 6)) for share, own in allocations]
    assert found == [("0", 0.8), ("1", 0.88), ("0", 0.08)]
