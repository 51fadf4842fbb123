"""What can be known of the images without building. scripts/check_images.py does the rest."""

import ast
import functools
import importlib.metadata
import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[2]
DOCKER = ROOT / "deploy/docker"
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
IMAGES = "gateway", "render", "worker-cpu", "worker-cuda"
OTHER_BACKEND = {"worker-cpu": "tercet_worker.kernels.triton", "worker-cuda": "tercet_worker.kernels.cpu"}
LOADED_BY_NAME = {"gateway": {"fastapi-offline", "python-multipart"}}  # for its files
OPTIONAL = "nixl"  # an extra, which no image has


def module_name(path):
    return ".".join(path.with_suffix("").parts).removesuffix(".__init__")


@functools.cache
def sources():
    packages = [ROOT / folder for folder in PROJECT["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]]
    return {module_name(path.relative_to(top.parent)): path for top in packages for path in top.rglob("*.py")}


@functools.cache
def providers():
    """Each installed module's library. Several libraries share `google` and `opentelemetry`."""
    return {
        re.sub(r"(/__init__)?\..*", "", line).replace("/", "."): name
        for library in importlib.metadata.distributions()
        for name in [canonicalize_name(library.name)]
        for line in re.findall(r"^\w[^,]*\.(?:py|so)(?=,)", library.read_text("RECORD") or "", re.MULTILINE)
    }


def with_parents(name):
    return [name.rsplit(".", cut)[0] for cut in range(name.count(".") + 1)]


@functools.cache
def imports_of(module):
    """Those inside functions too. A name taken from a module is listed as if it were a module itself."""
    names = []
    for node in ast.walk(ast.parse(sources()[module].read_text())):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{module} has a relative import"
            names += [f"{node.module}.{alias.name}" for alias in node.names]
    return [name for name in names if name.partition(".")[0] not in sys.stdlib_module_names]


def libraries_imported(modules, without=None):
    """Each library that these modules lead to, with a module that imports it."""
    found, seen, pending = {}, set(), list(modules)
    while pending:
        if (module := pending.pop()) in seen or without in with_parents(module):
            continue
        seen.add(module)
        for name in imports_of(module):
            if own := [parent for parent in with_parents(name) if parent in sources()]:
                pending += own
            elif name != OPTIONAL:
                library = next((providers()[parent] for parent in with_parents(name) if parent in providers()), name)
                found[library] = module
    return found


def read_list(name):
    lines = [line for line in (DOCKER / "requirements" / name).read_text().splitlines() if line and line[0] != "#"]
    return [each for line in lines for each in (read_list(line[3:]) if line.startswith("-r ") else [Requirement(line)])]


def by_name(requirements):
    return {canonicalize_name(requirement.name): requirement for requirement in requirements}


def installed_by(requirements):
    names, seen, pending = set(), set(), list(requirements)
    while pending:
        if str(requirement := pending.pop()) in seen:
            continue
        seen.add(str(requirement))
        names.add(canonicalize_name(requirement.name))
        for needed in map(Requirement, importlib.metadata.requires(requirement.name) or []):
            if not needed.marker or any(needed.marker.evaluate({"extra": x}) for x in requirement.extras or [""]):
                pending.append(needed)
    return names


DEPENDENCIES = by_name(map(Requirement, PROJECT["project"]["dependencies"]))
PINS = by_name(Requirement(line) for line in (ROOT / "constraints.txt").read_text().splitlines() if line[0] != "#")


def test_the_package_declares_what_it_imports():
    imported = libraries_imported(sources())
    assert {name: module for name, module in imported.items() if name not in DEPENDENCIES} == {}
    assert DEPENDENCIES.keys() - imported.keys() == set().union(*LOADED_BY_NAME.values())


def test_the_pins_satisfy_the_package():
    for name, requirement in DEPENDENCIES.items():
        (pin,) = PINS[name].specifier
        assert pin.version in requirement.specifier, name


@pytest.mark.parametrize("image", IMAGES)
def test_an_image_lists_what_its_service_imports(image):
    package = f"tercet_{image.partition('-')[0]}"
    modules = ["tercet.cli.main", "tercet.cli.chat", "tercet.cli.status"]
    modules += [module for module in sources() if package in with_parents(module)]
    imported, listed = libraries_imported(modules, OTHER_BACKEND.get(image)), by_name(read_list(f"{image}.txt"))
    assert {name: module for name, module in imported.items() if name not in listed} == {}
    assert listed.keys() - imported.keys() == LOADED_BY_NAME.get(image, set())
    for name, requirement in listed.items():
        assert requirement.extras == DEPENDENCIES[name].extras
        assert not requirement.specifier, "versions belong in constraints.txt"


@pytest.mark.parametrize("image", IMAGES)
def test_an_image_installs_pinned_versions_and_torch_only_for_a_worker(image):
    names = installed_by(read_list(f"{image}.txt"))
    assert ("torch" in names) == image.startswith("worker")
    # setuptools comes with the base image, and torch pins CUDA's libraries.
    assert [name for name in names - PINS.keys() if not name.startswith(("setuptools", "nvidia-", "cuda-"))] == []


def make(*arguments):
    inherited = {"PATH": os.environ["PATH"]}  # without the flags and variables of a `make test` around this one
    return subprocess.run(["make", "--silent", *arguments], cwd=ROOT, env=inherited, capture_output=True, text=True)


def test_make_builds_and_pushes_the_four_names():
    variables = "ENGINE=echo", "REGISTRY=registry.example.com/team", "TAG=v1"
    names = [f"registry.example.com/team/tercet-{image}:v1" for image in IMAGES]
    built = re.findall(r"^build .* IMAGE=(\S+) --tag (\S+) ", make("images", *variables).stdout, re.MULTILINE)
    assert built == list(zip(IMAGES, names, strict=True))
    assert make("push", *variables).stdout.splitlines() == [f"push {name}" for name in names]
    assert re.findall(r"^FROM base AS base-(\S+)", (DOCKER / "Dockerfile").read_text(), re.MULTILINE) == list(IMAGES)


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["push", "ENGINE=echo"], "Name a registry"),
        (["images", "ENGINE=echo", "IMAGES=render worker"], "There is no image 'worker'"),
        (["images", "ENGINE=no-such-engine"], "Install docker, podman or buildah"),
    ],
)
def test_make_refuses_before_it_starts(arguments, complaint):
    result = make(*arguments)
    assert (result.returncode, result.stdout) == (2, "")
    assert complaint in result.stderr
