"""The flags and values of `vllm serve` that are not Tercet's own: each is honoured, reported or refused by name."""

import os
import re
import shlex
from pathlib import Path
from unittest import mock

import pytest

from tercet.cli import flags, main, vllm_flags
from tercet.cli.serve import services
from tercet.runtime.errors import StartupError


def read(line, command="serve"):
    return main.read([command, "org/model", *shlex.split(line)])


@pytest.mark.parametrize(
    ("line", "own"),
    [
        ("-dp 4", "--num-workers 4"),
        (
            "--language-model-only --limit-mm-per-prompt.image 3",
            """--limit-mm-per-prompt '{"image": 0, "video": 0, "audio": 0}'""",
        ),
        ("""--media-io-kwargs '{"video": {"fps": 1, "num_frames": -1}}'""", "--mm-processor-kwargs.fps 1"),
        ("--no-language-model-only", ""),
        ("""--limit-mm-per-prompt '{"image": {"count": 2, "width": 512}}'""", "--limit-mm-per-prompt.image 2"),
        ("--spec-method ngram --spec-tokens 3", """-sc '{"method": "ngram", "num_speculative_tokens": 3}'"""),
        ("-sc.model org/draft", "--spec-model org/draft"),
        ("--structured-outputs-config.reasoning_parser qwen3", "--reasoning-parser qwen3"),
        ("--reasoning-config.reasoning_parser=qwen3 --reasoning-parser qwen3", "--reasoning-parser qwen3"),
        ("--logging-config.log_level CRITICAL --logging-config.formatter json", "--log-level error --log-format json"),
        ("--device_memory_utilization=0.5 --tensor-parallel 2", "--gpu-memory-utilization 0.5 -tp=2"),
        ("--kv-cache-memory 1G -q auto_awq --max-model-len AUTO", "--kv-cache-memory-bytes 1G -q awq"),
        ("--hf-overrides.a+ x --hf-overrides.a+=y,z", """--hf-overrides '{"a": ["x", "y", "z"]}'"""),
        ("--hf-overrides.a.b 1 --hf-overrides.a.c 2 --hf-overrides.a.b 3", """--hf-overrides.a '{"b": 3, "c": 2}'"""),
    ],
)
def test_honoured(line, own):
    assert read(line) == ("serve", read(own).settings, [])


@pytest.mark.parametrize(
    ("line", "reported"),
    [
        ("""--compilation_config '{"cudagraph_mode": "PIECEWISE"}' -cc.mode=3""", "--compilation-config"),
        ("-O3", "--optimization-level"),
        ("-O=2 -asc 4 --no-async-scheduling", "--api-server-count, --async-scheduling, --optimization-level"),
        ("--cudagraph-capture-sizes 1 2 4 --disable-cascade-attn", "--cudagraph-capture-sizes, --disable-cascade-attn"),
        ("--kernel-config.enable_flashinfer_autotune=False", "--kernel-config"),
        (
            "-ac.backend FLASH_ATTN -ac.use_non_causal false",
            "--attention-config.backend, --attention-config.use_non_causal",
        ),
        ("--config_format mistral --load_format mistral", "--config-format, --load-format mistral"),
        (
            "--kv-cache-dtype bfloat16 --mamba-ssm-cache-dtype float32",
            "--kv-cache-dtype bfloat16, --mamba-ssm-cache-dtype",
        ),
        (
            "--mm-processor-cache-gb 0 --limit-mm-per-prompt.vision_chunk 1",
            "--limit-mm-per-prompt.vision_chunk, --mm-processor-cache-gb",
        ),
        ("--reasoning-config.reasoning_end_str ''", "--reasoning-config.reasoning_end_str"),
        ("""-sc '{"method": "medusa", "model": "org/heads"}'""", "--speculative-config with the method medusa"),
        ("--cpu-offload-gb 0.0 --no-enable-sleep-mode", "--cpu-offload-gb, --enable-sleep-mode"),
        ("""--allowed-methods '["*"]' --uds None""", "--allowed-methods, --uds"),
        ("--tokenizer-revision main -dpl 1", "--data-parallel-size-local, --tokenizer-revision"),
    ],
)
def test_taken_with_no_effect_and_reported_in_one_line(line, reported, caplog):
    command_line = read(line)
    assert command_line.settings == read("").settings
    command_line.log_ignored()
    assert caplog.messages == [f"These flags have no effect on `tercet serve`: {reported}"]


@pytest.mark.parametrize(
    ("line", "own"),
    [
        ("-sc.method ngram -sc.draft_tensor_parallel_size 1", "-sc.method ngram"),
        ("--reasoning-parser-plugin nano.py --reasoning-parser nano_v3", "--reasoning-parser nano_v3"),
        ("--tool-call-parser-plugin calls.py --tool-call-parser hermes", "--tool-call-parser hermes"),
        ("--revision v2 --code-revision v2", "--revision v2"),
        ("-dp 2 -dpl 2", "--num-workers 2"),
        ("--kv-cache-dtype fp8_e4m3 --no-calculate-kv-scales", "--kv-cache-dtype fp8"),
    ],
)
def test_the_rest_of_a_setting_applies(line, own):
    assert (read(line).settings, len(read(line).ignored)) == (read(own).settings, 1)


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("--logits_processors a.b:C", "--logits-processors"),
        ("--kv-cache-dtype fp8_e5m2", "--kv-cache-dtype"),
        ("--kv-cache-dtype fp8 --calculate-kv-scales", "--calculate-kv-scales"),
        ("--kv-cache-dtype fp8_e4m3 --kv-cache-dtype-skip-layers 0 1", "--kv-cache-dtype-skip-layers"),
        ("--tokenizer-mode deepseek_v32", "--tokenizer-mode"),
        ("--tool-parser-plugin mine.py --tool-call-parser mine", "--tool-parser-plugin"),
        ("--structured-outputs-config.reasoning_parser_plugin a.py --reasoning-parser a", "--reasoning-parser-plugin"),
        ("--logprobs-mode processed_logprobs", "--logprobs-mode"),
        ("--return-tokens-as-token-ids", "--return-tokens-as-token-ids"),
        ("--no-trust-request-mm-kwargs", "--trust-request-mm-kwargs"),
        ("--ssl-ca-certs ca.pem --ssl-cert-reqs 2", "--ssl-cert-reqs"),
        ("--cpu-offload-gb 8", "--cpu-offload-gb"),
        ("-dpn 0", "--data-parallel-rank"),
        ("-dp 4 -dpl 2", "--data-parallel-size-local"),
        ("--revision v2 --code-revision main", "--code-revision"),
        ("--revision v2 --tokenizer org/other --tokenizer-revision v2", "--tokenizer-revision"),
        ("""-ac '{"backend": "FLEX_ATTENTION", "use_non_causal": true}'""", "--attention-config.use_non_causal"),
        ("-ac.use_noncausal true", "--attention-config.use_noncausal"),
        ("--attention-config 3", "--attention-config"),
        ("--reasoning-config.reasoning_end_str 'Time is up.</think>'", "--reasoning-config.reasoning_end_str"),
        ("--structured-outputs-config.enable_in_reasoning True", "--structured-outputs-config.enable_in_reasoning"),
        ("--media-io-kwargs.image.rgba_background_color [0,0,0]", "--media-io-kwargs.image"),
        ("-sc.method eagle -sc.rejection_sample_method synthetic", "--speculative-config.rejection_sample_method"),
        ("-sc.method ngarm", "--speculative-config"),
        ("--spec-tokens 2 -sc.method ngram -sc.num_speculative_tokens 3", "--spec-tokens"),
        ("--hf-token '${HF_TOKEN}'", "--hf-token"),
    ],
)
def test_what_would_change_an_answer_is_refused_by_name(line, named):
    with pytest.raises(StartupError, match=f"^{re.escape(named)} is refused: "):
        read(line)


def test_a_flag_with_no_effect_still_wins_over_its_variable(monkeypatch):
    monkeypatch.setenv("TERCET_LOAD_FORMAT", "dummy")
    assert read("--load-format hf").settings.load_format == "auto"


def test_only_serve_starts_replicas(monkeypatch):
    monkeypatch.setenv("TERCET_DATA_PARALLEL_SIZE", "2")
    assert read("").settings.num_workers == 2
    with pytest.raises(StartupError, match="a worker is one replica"):
        read("", "worker")


def test_the_hubs_token_reaches_the_library_and_the_children():
    from huggingface_hub import get_token

    with mock.patch.dict(os.environ):
        read("--hf-token hf_Xk29fj3kdlq0")
        read("--hf-token")
        assert get_token() == flags.to_environment({})["HF_TOKEN"] == "hf_Xk29fj3kdlq0"


def test_a_template_in_vllms_tree_is_missed_before_the_model_is_fetched():
    with pytest.raises(StartupError, match="copy it from vLLM's repository"):
        services.fetch(main.parse(["serve", "/no/model", "--chat-template", "examples/tools.jinja"])[1], 1)


def test_help_shows_only_tercets_own_flags(capsys):
    with pytest.raises(SystemExit):
        read("--help")
    shown = capsys.readouterr().out
    assert ("--config FILE" in shown, "--compilation-config" in shown, "--uds" in shown) == (True, False, False)


def test_the_manual_names_every_refusal():
    manual = (Path(__file__).parents[3] / "docs/vllm.md").read_text()
    words = [name.partition(".")[2] or flags.flag_name(name).removeprefix("--") for name in vllm_flags.REFUSED]
    assert [word for word in words if not re.search(f"{word}[` ]", manual)] == []
