"""The process in which templates run. It reads one JSON job a line, and writes one JSON answer a line."""

import contextlib
import functools
import json
import re
import resource
import signal
import sys
import traceback
from collections.abc import Iterator
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2 import meta, nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import SandboxedEnvironment

_MEMORY_BYTES = 1 << 30
_MAX_CHARACTERS = 1 << 26
_NAMING_FILTERS = {
    "map": ("filter", 0),
    **dict.fromkeys(("select", "reject"), ("test", 0)),
    **dict.fromkeys(("selectattr", "rejectattr"), ("test", 1)),
}
"""Those that take the name of another filter or of a test, and which argument that is."""


class _Refusal(Exception):
    """No mistake in the template, so it has no line."""


class _OverLimit(Exception):
    """The template wrote too much."""


class _Generation(Extension):
    """transformers adds this block, which only marks the assistant's text."""

    tags = {"generation"}

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _raise_exception(message: str) -> NoReturn:
    raise _Refusal(str(message) or "it gave no reason")


def _tojson(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    value = list(value) if isinstance(value, Iterator) else value  # as `map` and `select` give
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


# This offers what transformers' environment does, and what templates written for other servers use besides. Those
# also change lists, which is harmless here, since a job's variables are its own copy.
_ENVIRONMENT = SandboxedEnvironment(
    trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, "jinja2.ext.loopcontrols", "jinja2.ext.do"]
)
_ENVIRONMENT.filters["tojson"] = _tojson
_ENVIRONMENT.filters["from_json"] = _ENVIRONMENT.filters["fromjson"] = lambda text: json.loads(text)
_ENVIRONMENT.globals["raise_exception"] = _raise_exception
_ENVIRONMENT.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
_ENVIRONMENT.globals["dict"] = lambda *pairs, **items: dict(*pairs, **items)  # the class has unguarded methods


@functools.lru_cache(maxsize=8)
def _compile(source: str) -> jinja2.Template:
    try:
        return _ENVIRONMENT.from_string(source)
    except SyntaxError as error:  # Jinja leaves a few, such as a `break` outside a loop, for Python to find
        # Its code ends with pairs of a template's line and the line of code at which that starts.
        pairs = re.findall(r"(\d+)=(\d+)", _ENVIRONMENT.compile(source, raw=True).rpartition("debug_info")[2])
        lines = [int(line) for line, start in pairs if int(start) <= (error.lineno or 0)]
        raise jinja2.TemplateSyntaxError(error.msg, lines[-1] if lines else 1) from None


def _filters_and_tests(tree: nodes.Template) -> Iterator[tuple[int, str, str]]:
    """The line, kind and name of each use."""
    for test in tree.find_all(nodes.Test):
        yield test.lineno, "test", test.name
    for node in tree.find_all(nodes.Filter):
        yield node.lineno, "filter", node.name
        if node.name in _NAMING_FILTERS:
            kind, place = _NAMING_FILTERS[node.name]
            if place < len(node.args) and isinstance(name := node.args[place], nodes.Const):
                yield node.lineno, kind, str(name.value)


def _check_names(tree: nodes.Template) -> None:
    """Within an `if`, Jinja would not miss a filter or a test until some request got there."""
    known = {"filter": set(_ENVIRONMENT.filters), "test": set(_ENVIRONMENT.tests)}
    for test in tree.find_all(nodes.Test):
        if test.name in known and isinstance(test.node, nodes.Const):  # the template asks first: `'name' is filter`
            known[test.name].add(test.node.value)
    for line, kind, name in sorted(_filters_and_tests(tree)):
        if name not in known[kind]:
            raise jinja2.TemplateSyntaxError(f"No {kind} named {name!r}", line)


def _loops_over_content(tree: nodes.Template) -> bool:
    def is_content(node: nodes.Node | None) -> bool:
        match node:
            case (
                nodes.Getattr(attr="content")
                | nodes.Getitem(arg=nodes.Const(value="content"))
                | nodes.Name(name="content")
            ):
                return True
            case nodes.Filter(node=inner):
                return is_content(inner)
        return False

    return any(is_content(loop.iter) for loop in tree.find_all(nodes.For))


def _inspect(source: str) -> dict[str, Any]:
    _check_names(tree := _ENVIRONMENT.parse(source))
    _compile(source)
    return {
        "takes_parts": _loops_over_content(tree),
        "names": sorted(meta.find_undeclared_variables(tree)),
    }


def _render(source: str, variables: dict[str, Any]) -> str:
    chunks, length = [], 0
    for chunk in _compile(source).generate(variables):
        if (length := length + len(chunk)) > _MAX_CHARACTERS:
            raise _OverLimit(f"it wrote more than {_MAX_CHARACTERS} characters")
        chunks.append(chunk)
    return "".join(chunks)


def _line_of(error: Exception) -> int | None:
    """Jinja rewrites a traceback to show the template's lines. The last is the one within any macro."""
    lines = [line for frame, line in traceback.walk_tb(error.__traceback__) if frame.f_code.co_filename == "<template>"]
    return lines[-1] if lines else None


def _answer(job: dict[str, Any]) -> bytes:
    line = None
    try:
        if (variables := job["variables"]) is None:
            return json.dumps({"result": _inspect(job["source"])}).encode()
        return json.dumps({"result": _render(job["source"], variables)}, ensure_ascii=False).encode()
    except jinja2.TemplateSyntaxError as error:
        cause, line = str(error.message), error.lineno
    except (MemoryError, _OverLimit) as error:
        return json.dumps({"limit": str(error) or "it needs too much memory"}).encode()
    except Exception as error:  # a template is a program, and may raise anything
        cause = str(error) or type(error).__name__
        line = None if isinstance(error, _Refusal) else _line_of(error)
    return json.dumps({"error": " ".join(cause[:300].split()), "line": line}).encode()


def main() -> None:
    with contextlib.suppress(ValueError, OSError):  # a lower limit is in force, or the system has none
        resource.setrlimit(resource.RLIMIT_AS, (_MEMORY_BYTES, _MEMORY_BYTES))
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # systemd sends it to every process, while requests drain
    for line in sys.stdin.buffer:
        job = json.loads(line)
        # The signal ends the process, even within one long operation. It counts CPU time, so load cannot set it off.
        signal.setitimer(signal.ITIMER_PROF, job["limit_s"])
        answer = _answer(job)
        signal.setitimer(signal.ITIMER_PROF, 0)
        sys.stdout.buffer.write(answer + b"\n")
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    main()
