"""An operator's ordinary mistakes with keys and variables, none of which may leave a server open."""

import os
import re
import shlex
import string
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tercet.cli import flags, main
from tercet.runtime import keys
from tercet.runtime.errors import StartupError

KEY, OTHER = "Xk29fj3kdlq0", "q81Lmz0p3Vtw"


def parse(line="", **variables):
    with mock.patch.dict(os.environ, variables, clear=True):
        return main.parse(["serve", "org/model", *shlex.split(line)])[1]


@pytest.mark.parametrize(
    ("line", "variables", "said"),
    [
        ("", {"TERCET_API_KEY": ""}, "TERCET_API_KEY is empty"),
        ("", {"TERCET_API_KEY": " \n"}, "TERCET_API_KEY is empty"),
        ("", {"TERCET_API_KEY": "", "VLLM_API_KEY": KEY}, "TERCET_API_KEY is empty"),
        ("", {"tercet_api_key": ""}, "TERCET_API_KEY is empty"),
        ("--allow-unauthenticated", {"TERCET_API_KEY": ""}, "TERCET_API_KEY is empty"),
        ("", {"TERCET_API_KEY": ","}, "TERCET_API_KEY .* holds no key"),
        ("", {"TERCET_API_KEY": "[]"}, "TERCET_API_KEY .* holds no key"),
        ("", {"TERCET_API_KEY": '[""]'}, "TERCET_API_KEY .* empty"),
        ("", {"VLLM_API_KEY": ""}, "VLLM_API_KEY .* empty"),
        ("", {"TERCET_TENANTS_FILE": ""}, "TERCET_TENANTS_FILE is empty"),
        ("", {"TERCET_GRPC_TOKEN": ""}, "TERCET_GRPC_TOKEN is empty"),
        ("", {"TERCET_SSL_CERTFILE": ""}, "TERCET_SSL_CERTFILE is empty"),
        ("--api-key ''", {}, "--api-key is empty"),
        (f"--api-key {KEY} ''", {}, "--api-key .* empty"),
        ("--api-key []", {}, "--api-key .* holds no key"),
        ("--tenants-file ''", {}, "--tenants-file is empty"),
        ("--grpc-token None", {}, "--grpc-token is empty"),
        ("", {"TERCET_API_KEYS": KEY}, "no variable TERCET_API_KEYS; try TERCET_API_KEY"),
        ("", {"TERCET_TENANT_FILE": "tenants.yaml"}, "try TERCET_TENANTS_FILE"),
        ("", {"TERCET_NOTHING_LIKE_IT": ""}, "no variable TERCET_NOTHING_LIKE_IT; unset it"),
        ("", {"VLLM_API_KEYS": KEY}, "try VLLM_API_KEY"),
        ("", {"VLLM_USE_MODELSCOPE": "True"}, "VLLM_USE_MODELSCOPE is refused"),
        ("", {"TERCET_API_KEY": f"a,{KEY}"}, "fewer than 8 characters; give a JSON list"),
        (f"--api-key {KEY},{OTHER}", {}, "put spaces between keys"),
        ("", {"TERCET_API_KEY": f"{KEY} {OTHER}"}, "no spaces"),
        ("", {"TERCET_API_KEY": f'"{KEY}"'}, "quotes around it"),
        ("", {"TERCET_API_KEY": f"[{KEY},{OTHER}]"}, "in brackets but is not JSON"),
        ("", {"TERCET_API_KEY": f"['{KEY}']"}, "in brackets but is not JSON"),
        (f'--api-key ["{KEY}"]', {}, "in brackets but is not JSON"),
        ("", {"TERCET_API_KEY": "$(API_KEY)"}, "never filled in"),
        ("", {"TERCET_GRPC_TOKEN": "changeme"}, "TERCET_GRPC_TOKEN .* placeholder"),
        (f"--api-key sha256:{'0f' * 32}", {}, "only the tenants file"),
    ],
)
def test_a_slip_stops_start_up_and_is_named(line, variables, said):
    with pytest.raises(StartupError, match=said) as refusal:
        parse(line, **variables)
    assert KEY not in str(refusal.value)


@pytest.mark.parametrize(
    ("line", "variables", "found"),
    [
        ("", {"VLLM_API_KEY": f"{KEY}\n"}, [KEY]),
        ("", {"VLLM_API_KEY": f"a,{KEY}"}, [f"a,{KEY}"]),  # as in vLLM, it holds one key
        ("", {"TERCET_API_KEY": f" {KEY},\n{OTHER}\r\n"}, [KEY, OTHER]),
        ("", {"TERCET_API_KEY": f'["a,{KEY}"]\n'}, [f"a,{KEY}"]),
        ("", {"TERCET_API_KEY": KEY, "VLLM_API_KEY": ""}, [KEY]),
        (f"--api-key {KEY}", {"TERCET_API_KEY": ""}, [KEY]),
        ("--api-key token-abc123", {}, ["token-abc123"]),
    ],
)
def test_keys_as_people_give_them(line, variables, found):
    assert parse(line, **variables).api_key == found


def test_a_token_from_a_file_loses_its_line_break():
    assert parse(TERCET_GRPC_TOKEN=f"{KEY}\n").grpc_token == KEY


def test_harmless_variables_pass():
    """Those that Kubernetes makes for Services, those of other commands, and empty ones that guard nothing."""
    variables = {"TERCET_URL": "http://llm", "TERCET_WORKERS": "a:1", "TERCET_LOG_LEVEL": ""}
    for service in ("TERCET", "TERCET_HTTP", "TERCET_METRICS", "TERCET_CHAT_WORKER"):
        variables |= {f"{service}_{name}": "80" for name in ("SERVICE_PORT", "SERVICE_PORT_HTTP", "PORT_80_TCP_PORT")}
        variables |= {f"{service}_{name}": "10.0.0.1" for name in ("SERVICE_HOST", "PORT_80_TCP_ADDR")}
        variables |= {f"{service}_{name}": "tcp://10.0.0.1:80" for name in ("PORT", "PORT_80_TCP")}
    assert parse(**variables) == parse()


def test_a_child_inherits_no_variable_that_its_settings_leave_unset():
    with mock.patch.dict(os.environ, {"TERCET_REVISION": "v2", "VLLM_API_KEY": "", "HOME": "/home"}, clear=True):
        given = flags.to_environment({"revision": None, "api_key": [], "port": 1, "seed": 0, "hf_overrides": {}})
    assert given == {"HOME": "/home", "TERCET_PORT": "1", "TERCET_SEED": "0", "TERCET_HF_OVERRIDES": "{}"}


@pytest.mark.parametrize(
    "text",
    [
        *("$KEY", "${KEY}", "sk-$API_KEY", "$(cat key)", "%KEY%", "{{key}}", "{key}", "<KEY>", "sk-<your-key>"),
        *("none", "NULL", "undefined", "~", "...", "sk-...", "***", "xxxxx", "TODO", "replace-me-4", "CHANGE_ME"),
        *("KEY", "API_KEY", "VLLM_API_KEY", "$1", "$KEY1$KEY2", "os.environ/KEY", "env:KEY", "/run/secrets/api"),
        *("your-api-key", "YOUR_KEY_HERE", "k\u200bey"),
    ],
)
def test_placeholders_are_no_keys(text):
    with pytest.raises(ValueError, match="a key") as refusal:
        keys.check_key(text)
    assert not re.search(rf"(?<!\w){re.escape(text)}(?!\w)", str(refusal.value))


@given(st.text(string.ascii_letters + string.digits + "+/=_-", max_size=40))
def test_generated_keys_are_keys(text):
    key = f"{text}7fq2"
    assert keys.clean_key(key) == key
