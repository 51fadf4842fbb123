"""The public names that docs/stability.md promises. Run it to add new ones to the record; it never removes any."""

import contextlib
import importlib
import inspect
import io
import json
import pkgutil
import re
from pathlib import Path

import tercet
from tercet import plugins, v1
from tercet.cli import main
from tercet.runtime.settings import GatewaySettings
from tercet_gateway.app import build_api
from tercet_gateway.serving.gateway import Gateway

ROOT = Path(__file__).parents[2]
RECORD = ROOT / "tests/surface.txt"


def routes():
    settings = GatewaySettings(render=["127.0.0.1:1"], enable_tokenizer_info_endpoint=True)
    document = build_api(Gateway(settings)).openapi()
    for path, methods in document["paths"].items():
        for method, operation in methods.items():
            yield f"route {path}", method.upper()
            for name in re.findall(r'#/components/schemas/([^"]+)', json.dumps(operation.get("requestBody"))):
                fields = document["components"]["schemas"][name].get("properties", ())
                yield from ((f"route {path} takes", field) for field in fields)


def flags():
    for command in (*main._SERVICES, *main._CLIENTS):
        with contextlib.redirect_stdout(io.StringIO()) as shown, contextlib.suppress(SystemExit):
            if command in main._CLIENTS:
                importlib.import_module(main._CLIENTS[command].module).run(["--help"])
            main.parse([command, "--help"])
        for spellings in re.findall(r"^  (-\S+(?: \S+)*)", shown.getvalue(), re.MULTILINE):
            yield from ((f"tercet {command}", flag) for flag in re.findall(r"(?:^|, )(-[\w-]+)", spellings))


def helm_values(node=None, path="helm"):
    node = node or json.loads((ROOT / "deploy/helm/tercet/values.schema.json").read_text())
    for name, child in node.get("properties", {}).items():
        yield path, name
        if name != "flags":  # those of the commands
            yield from helm_values(child, f"{path} {name}")
    for name, child in node.get("definitions", {}).items():
        yield from helm_values(child, f"{path} <{name}>")
    if each := node.get("additionalProperties"):
        yield from helm_values(each, f"{path} *")


def protos():
    def declared(scope, messages, enums):
        for enum in enums.values():
            yield from ((f"proto {scope}{enum.name}", f"{value.name}={value.number}") for value in enum.values)
        for message in messages.values():
            yield from ((f"proto {scope}{message.name}", f"{one.name}={one.number}") for one in message.fields)
            nested = {name: one for name, one in message.nested_types_by_name.items() if not one.GetOptions().map_entry}
            yield from declared(f"{scope}{message.name}.", nested, message.enum_types_by_name)

    for module in pkgutil.iter_modules(v1.__path__):
        if module.name.endswith("_pb2"):
            file = importlib.import_module(f"tercet.v1.{module.name}").DESCRIPTOR
            yield from declared("", file.message_types_by_name, file.enum_types_by_name)
            for service in file.services_by_name.values():
                yield from ((f"proto {service.name}", method.name) for method in service.methods)


def plugin_interface():
    for name in plugins.__all__:
        yield "plugins", name
        if inspect.isclass(found := getattr(plugins, name)):
            members = {*vars(found), *inspect.get_annotations(found)}
            yield from ((f"plugins {name}", member) for member in members if not member.startswith("_"))


def python_api():
    for name in set(tercet.__all__) - {"__version__"}:
        yield "python", name
        found = getattr(tercet, name)
        members = {member for member in (*vars(found), *inspect.get_annotations(found)) if not member.startswith("_")}
        yield from ((f"python {name}", member) for member in members)
        for member in members:
            if inspect.isfunction(method := getattr(found, member, None)):
                yield from ((f"python {name}.{member}", one) for one in list(inspect.signature(method).parameters)[1:])


def current():
    return {*routes(), *flags(), *helm_values(), *protos(), *plugin_interface(), *python_api()}


def recorded():
    lines = (line.split(": ") for line in RECORD.read_text().splitlines())
    return {(owner, name) for owner, names in lines for name in names.split()}


if __name__ == "__main__":
    RECORD.touch()
    owners = {}
    for owner, name in sorted(recorded() | current()):
        owners.setdefault(owner, []).append(name)
    RECORD.write_text("".join(f"{owner}: {' '.join(names)}\n" for owner, names in owners.items()))
