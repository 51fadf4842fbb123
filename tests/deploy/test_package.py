"""Each way to install gives the whole of Tercet, which then serves with the checkout out of reach."""

import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv
from pathlib import Path

import httpx
import pytest
from packaging.requirements import Requirement

from tercet import __version__
from tests.support.models import save_quick_chat_model
from tests.support.processes import Process, free_port

ROOT = Path(__file__).parents[2]
PACKAGES = "shared/tercet", *(str(path.relative_to(ROOT)) for path in ROOT.glob("services/*/tercet_*"))
WAYS = "wheel", "sdist", "git", "image"


def run(*command, cwd):
    result = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def files_under(folder):
    paths = [path for path in folder.rglob("*") if path.is_file() and "__pycache__" not in path.parts]
    return {f"{folder.name}/{path.relative_to(folder)}": path.read_bytes() for path in paths}


def copy(names, source, target):
    for name in names:
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        if (source / name).is_dir():
            shutil.copytree(source / name, target / name, ignore=shutil.ignore_patterns("__pycache__"))
        elif (source / name).exists():
            shutil.copy(source / name, target / name)
    return target


class Environment:
    """A new virtual environment. It borrows this one's libraries, whose .pth files, and so the checkout, it ignores."""

    def __init__(self, folder, requirement):
        venv.create(folder, symlinks=True)
        self.bin, (self.site,) = folder / "bin", folder.glob("lib/python*/site-packages")
        (self.site / "libraries.pth").write_text(sysconfig.get_path("purelib"))
        offline = "--no-index", "--no-deps", "--no-build-isolation", "--check-build-dependencies", "--no-cache-dir"
        pip = self.bin / "python", "-m", "pip", "install", "--ignore-installed", "--no-compile"
        run(*pip, *offline, requirement, cwd=folder)

    def files(self):
        folders = [path for path in self.site.iterdir() if path.is_dir() and path.suffix != ".dist-info"]
        return {name: content for folder in folders for name, content in files_under(folder).items()}

    def metadata(self, name):
        return (self.site / f"tercet-{__version__}.dist-info" / name).read_text()


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree, committed. Files in the packages that git ignores lie there too, and no install has them."""
    folder = copy(PACKAGES, ROOT, tmp_path_factory.mktemp("repository"))
    names = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT).split("\0")[:-1]
    copy([name for name in names if not name.startswith(PACKAGES)], ROOT, folder)
    git = "git", "-c", "user.name=Test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"
    for words in (["init"], ["add", "."], ["commit", "--no-verify", "--message", "Everything"]):
        run(*git, *words, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def installs(repository, tmp_path_factory):
    dist = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "hatchling", "build", "--directory", dist, cwd=repository)
    admitted = [line[1:] for line in (repository / ".dockerignore").read_text().splitlines() if line.startswith("!")]
    requirements = {
        "wheel": dist / f"tercet-{__version__}-py3-none-any.whl",
        "sdist": dist / f"tercet-{__version__}.tar.gz",
        "git": f"git+{repository.as_uri()}",
        "image": copy(admitted, repository, tmp_path_factory.mktemp("context")),
    }
    return {way: Environment(tmp_path_factory.mktemp(way), requirements[way]) for way in WAYS}


@pytest.mark.parametrize("way", WAYS)
def test_an_install_holds_every_file_of_the_packages(repository, installs, way):
    expected = {name: content for folder in PACKAGES for name, content in files_under(repository / folder).items()}
    assert {"tercet_gateway/admission/leases.lua", "tercet/v1/worker_pb2.pyi"} <= expected.keys()
    assert {f"tercet_gateway/playground/static/{name}" for name in ("index.html", "chat/chat.js")} <= expected.keys()
    installed = installs[way].files()
    assert sorted(installed) == sorted(expected)
    assert [name for name in expected if installed[name] != expected[name]] == []
    for name in ("METADATA", "entry_points.txt"):
        assert installs[way].metadata(name) == installs["wheel"].metadata(name)


def test_a_plain_install_asks_for_every_dependency(repository, installs):
    declared = tomllib.loads((repository / "pyproject.toml").read_text())["project"]["dependencies"]
    lines = installs["wheel"].metadata("METADATA").splitlines()
    asked = {line.removeprefix("Requires-Dist: ") for line in lines if line.startswith("Requires-Dist: ")}
    assert {Requirement(one) for one in asked if "extra ==" not in one} == set(map(Requirement, declared))


def test_the_installed_command_serves_outside_the_checkout(installs, redis, tmp_path, monkeypatch):
    """The installs are equal, so one speaks for all. With Redis, the gateway needs its Lua script."""
    monkeypatch.delenv("PYTHONPATH", raising=False)
    install = installs["sdist"]
    paths = run(install.bin / "python", "-c", "import sys; print(*sys.path, sep='\\n')", cwd=tmp_path).splitlines()
    assert not {str((ROOT / folder).parent) for folder in PACKAGES} & set(paths)

    model, port = save_quick_chat_model(tmp_path / "model"), free_port()
    flags = "--port", port, "--num-threads", 1, "--redis-url", redis.url, "--redis-fail-closed", "--redis-timeout", 30
    with Process([install.bin / "tercet", "serve", model, *flags], tmp_path, port) as server:
        server.wait_for("Ctrl-C")
        body = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 5, "ignore_eos": True}
        response = httpx.post(f"http://{server.address}/v1/chat/completions", json=body, timeout=200, trust_env=False)
        assert response.status_code == 200, response.text
        assert response.json()["usage"]["completion_tokens"] == 5
        assert {Path(process.cmdline()[0]).parent for process in server.descendants()} == {install.bin}
        assert "Traceback" not in server.log
