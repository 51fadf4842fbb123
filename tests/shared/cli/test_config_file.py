"""`--config FILE`: it means what the same flags do, and a slip in it stops start-up without showing a secret."""

import shlex

import pytest

from tercet.cli import flags, main
from tercet.runtime.errors import StartupError

KEY = "Xk29fj3kdlq0"
FILE = f"""\
# As vLLM's manual writes it.
model: org/model
port: 6379
max_model_len: 16K
revision: 0123
amx: off
served-model-name:
  - 1.10
  - café
api-key: {KEY}
trust-remote-code: true
enable-prefix-caching: false
no-enable-chunked-prefill: true
quantization:
lora-modules: [{{name: sql, path: org/sql}}]
hf-overrides:
  rope_theta: 1e6
  id2label: {{0: spam}}
default-chat-template-kwargs: {{today: 2025-01-31, enable_thinking: no}}
speculative-config.method: ngram
pooler-config: '{{"pooling_type": "CLS"}}'
uvicorn-log-level: info
compilation-config:
  pass_config: {{fuse_norm_quant: true}}
"""
LINE = f"""org/model --port 6379 --max-model-len 16384 --revision 0123 --amx off --served-model-name 1.10 café
    --api-key {KEY} --trust-remote-code --no-enable-prefix-caching --no-enable-chunked-prefill
    --lora-modules '{{"name": "sql", "path": "org/sql"}}'
    --hf-overrides '{{"rope_theta": 1000000.0, "id2label": {{"0": "spam"}}}}'
    --default-chat-template-kwargs '{{"today": "2025-01-31", "enable_thinking": false}}'
    -sc '{{"method": "ngram"}}' --pooler-config.pooling_type CLS --uvicorn-log-level info -cc.mode 3"""


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(content, line="", command="serve"):
        (tmp_path / "a.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
        return main.read([command, *shlex.split(line), "--config", "a.yaml"])

    return run


@pytest.mark.parametrize(
    "content",
    [FILE, FILE.replace("\n", "\r\n").encode("utf-8-sig"), FILE.encode("utf-16"), f"---\n{FILE}...\n"],
    ids=["plain", "windows", "utf-16", "marked"],
)
def test_a_file_means_what_its_flags_do(read, content):
    assert read(content) == main.read(["serve", *shlex.split(LINE)])


@pytest.mark.parametrize(
    ("line", "name", "value"),
    [
        ("org/other", "model", "org/other"),
        ("--model org/other", "model", "org/other"),
        ("--port 1", "port", 1),
        ("--no-trust-remote-code", "trust_remote_code", False),
        ("--api-key own", "api_key", ["own"]),
        ("--revision ''", "revision", None),
        ("--hf-overrides.a 1", "hf_overrides", {"a": 1}),
        ("-sc.num_speculative_tokens 2", "speculative_config", {"method": "ngram", "num_speculative_tokens": 2}),
        ("""-sc '{"method": "none"}'""", "speculative_config", {"method": "none"}),
    ],
)
def test_the_command_line_wins(read, line, name, value):
    assert getattr(read(FILE, line).settings, name) == value


def test_the_file_wins_over_variables(read, monkeypatch):
    for name, value in {"TERCET_PORT": "1", "TERCET_SEED": "5", "VLLM_API_KEY": "other"}.items():
        monkeypatch.setenv(name, value)
    settings = read(FILE).settings
    assert (settings.port, settings.seed, settings.api_key) == (6379, 5, [KEY])
    monkeypatch.setenv("TERCET_CONFIG", "a.yaml")
    assert main.parse(["serve"])[1] == settings
    assert "TERCET_CONFIG" not in flags.to_environment({})  # a child gets the settings, and never reads the file


def test_services_share_a_file(read):
    content = f"model: org/model\nrender: [a:1]\napi-key: {KEY}\nblock-size: 64\nspec-method: ngram"
    gateway, render, worker = (read(content, command=command) for command in ("gateway", "render", "worker"))
    assert (gateway.settings.api_key, render.settings.model, worker.settings.block_size) == ([KEY], "org/model", 64)
    assert worker.ignored == ["--api-key", "--render"]
    with pytest.raises(StartupError, match="line 2: render is not a flag"):
        read(content)


_ALIASES = "".join(f"  k{n}: &k{n} [{f'*k{n - 1}, ' * 9}]\n" for n in range(1, 20))


@pytest.mark.parametrize(
    ("content", "said"),
    [
        ("", "the file is empty"),
        ("# port: 1\n---\n", "the file is empty"),
        (f"api-key:{KEY}", "a colon, a space and a value"),
        (f"- api-key: {KEY}", "a colon, a space and a value"),
        (f"api-key: '{KEY}\nport: 1", "line 2 is not YAML"),
        (f"api-key: *{KEY}", "line 1 is not YAML"),
        (f"api-key: !{KEY}", "line 1 has a tag"),
        ("port: 1\n---\nport: 2", "another document"),
        ("hf-overrides:\n\ta: 1", "line 2 is not YAML"),
        ("hf-overrides:\n\xa0\xa0a: 1", "no-break space"),
        ("model: café".encode("latin-1"), "not UTF-8"),
        ("port: 1\nseed: 1\nport: 2", "port is on line 1 and on line 3"),
        ("hf-overrides:\n  a: 1\n  a: 2", "a is on line 2 and on line 3"),
        ("max-num-seqs: 1\nmax_num_seqs: 2", "line 2: max_num_seqs is also set at a.yaml, line 1"),
        ("enforce-eager: true\nno-enforce-eager: true", "is also set"),
        ("hf-overrides.a: 1\nhf-overrides: {}", "is also set"),
        (f"api-keys: {KEY}", "line 1: api-keys is not a flag; try api-key"),
        (f"Api-Key: {KEY}", "try api-key"),
        (f"api-key:\n{KEY}:", "line 2: a key is not a flag"),
        ("config: b.yaml", "cannot name another"),
        ("api-key:", "line 1: --api-key is empty"),
        ("api-key: []", "--api-key is empty"),
        ("tenants-file: null", "--tenants-file is empty"),
        ("api-key: ${API_KEY}", "never filled in"),
        (f"api-key: {KEY},{KEY}", "line 1: --api-key is refused: a comma"),
        (f"grpc-token: [{KEY}]", "takes one value"),
        (f"redis-url: {KEY}@host", "line 1: --redis-url is refused"),
        ("enforce-eager:", "needs true or false"),
        ("enable-sleep-mode: ture", "must be true or false"),
        ("seed: 1\nport: http", "line 2: --port is refused"),
        ("attention-config:\n  use_non_causal: yes", "line 1: --attention-config.use_non_causal is refused"),
        ("chat-template: {{ messages }}", "quote a value that starts with a brace"),
        ('revision: "\\0"', "NUL"),
        ("hf-overrides: &a {b: *a}", "what JSON can hold"),
        pytest.param(f"hf-overrides:\n  k0: &k0 1\n{_ALIASES}", "larger than 120,000 bytes", id="aliases"),
        pytest.param("hf-overrides: " + "[" * 600, "nested too deeply", id="deep"),
        pytest.param("#" * 2**21, "larger than 1 MiB", id="large"),
    ],
)
def test_a_slip_is_named_and_no_secret_is_shown(read, content, said):
    with pytest.raises(StartupError, match=f"^a.yaml.*{said}") as refusal:
        read(content, "org/model")
    assert KEY not in str(refusal.value)


@pytest.mark.parametrize(
    ("line", "variable", "said"),
    [
        ("--config ''", None, "--config is empty"),
        ("", "", "TERCET_CONFIG is empty"),
        ("--config a.yaml --config=b.yaml", None, "given twice"),
        ("--config /no/file.yaml", None, "Cannot read --config /no/file.yaml .No such file"),
    ],
)
def test_no_file_is_no_default(monkeypatch, line, variable, said):
    if variable is not None:
        monkeypatch.setenv("TERCET_CONFIG", variable)
    with pytest.raises(StartupError, match=said):
        main.parse(["serve", "org/model", *shlex.split(line)])
