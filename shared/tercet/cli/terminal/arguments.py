"""The flags that say which gateway to ask, and with what key."""

import argparse
import os
import re

from tercet.cli.terminal.client import DEFAULT_URL, Client, Failure
from tercet.runtime.argument_types import base_url, word_list


def new_parser(command: str, description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(f"tercet {command}", "%(prog)s [flags]", description, allow_abbrev=False)
    url = os.environ.get("TERCET_URL") or DEFAULT_URL
    parser.add_argument("--url", type=base_url, default=url, help=f"By default TERCET_URL, or {DEFAULT_URL}")
    parser.add_argument("--api-key", metavar="KEY", help="By default the first in TERCET_API_KEY, or VLLM_API_KEY")
    return parser


def client(given: argparse.Namespace) -> Client:
    key = (_key_from_environment() if given.api_key is None else given.api_key).strip()
    if not re.fullmatch(r"[ -~]*", key):
        raise Failure("An API key may hold only printable ASCII characters.")
    return Client(given.url, key)


def _key_from_environment() -> str:
    """As a gateway reads them, so that its own container has a key that works.

    Never OPENAI_API_KEY, which is a secret between the user and another company.
    """
    try:
        keys = word_list(os.environ.get("TERCET_API_KEY", ""))
    except ValueError:
        raise Failure("TERCET_API_KEY must be a key, keys with commas between them, or a JSON list.") from None
    return keys[0] if keys else os.environ.get("VLLM_API_KEY", "")
