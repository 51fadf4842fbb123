import contextlib
import os

import pytest

from tests.support.browser import chromium, firefox, tab
from tests.support.playground import (
    DESKTOP,
    ODD_NAME,
    opened,
)
from tests.support.processes import Tercet


@pytest.fixture(scope="package")
def render(tmp_path_factory, quick_model):
    """No worker has its second name."""
    flags = "--served-model-name", "quick", ODD_NAME, "--reasoning-parser", "qwen3"
    with Tercet(tmp_path_factory.mktemp("render"), "render", quick_model, *flags) as process:
        yield process


@pytest.fixture(scope="package")
def front(tmp_path_factory, render, quick_worker):
    flags = "--render", render.address, "--workers", quick_worker.address, "--worker-timeout", 200
    with Tercet(tmp_path_factory.mktemp("front"), "gateway", *flags) as process:
        yield process.healthy()
        assert "Traceback" not in process.log, process.log


@pytest.fixture(scope="package")
def browser():
    with firefox(path) if (path := os.environ.get("TEST_FIREFOX")) else chromium() as launched:
        yield launched


@pytest.fixture
def new_tab(browser):
    with contextlib.ExitStack() as stack:
        yield lambda home, screen=DESKTOP: stack.enter_context(tab(browser, home, **screen))


@pytest.fixture
def page(new_tab, front):
    return opened(new_tab(front.url), front.url)
