"""Renders a stranger's Jinja template in the environment that transformers gives one.

Jinja's sandbox keeps it from Python's objects, and a child process from our time and memory.
Children are kept for later calls, and end when their input does.
"""

import atexit
import json
import os
import resource
import signal
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

from jinja2 import Template, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.meta import find_undeclared_variables
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from modelkiln._util.isolate import module_command
from modelkiln.errors import InputError, KilnError

_CPU_SECONDS, _MEMORY = 5, 2**30
_GROWTH, _CHARACTERS = 8, 100_000
"""The limit of a rendered text: so many times its input's length, and so many characters more."""
_idle: "list[subprocess.Popen[str]]" = []


class TemplateError(InputError):
    """A template refused its variables, is faulty, or passed a limit."""


class TooSlowError(TemplateError):
    """A template used up its time."""


def render(template: str, variables: Mapping[str, Any], now: datetime | None = None) -> str:
    """The template's text, given variables that JSON can hold. `now` stands in for the clock."""
    moment = (now or datetime.now().astimezone()).replace(tzinfo=None).isoformat()
    return str(_ask({"template": template, "variables": variables, "now": moment}))


def variables_of(template: str) -> frozenset[str]:
    """The names of the variables that a template reads."""
    return frozenset(_ask({"template": template}))


def _ask(question: dict[str, Any]) -> Any:
    line, child = json.dumps(question), _take_child()
    assert child.stdin
    assert child.stdout
    reply = ""
    try:
        with suppress(BrokenPipeError):
            print(line, file=child.stdin, flush=True)
        reply = child.stdout.readline()
    finally:
        if reply.endswith("\n"):
            _idle.append(child)
        else:
            _end(child)
    if child.returncode == -signal.SIGPROF:
        raise TooSlowError(f"it needs more than {_CPU_SECONDS} s")
    if not reply.endswith("\n"):
        raise KilnError(
            f"The process that renders chat templates ended with {child.returncode}. Check this "
            "machine's memory, and try again."
        )
    result, error = json.loads(reply)
    if error:
        raise TemplateError(error)
    return result


def _take_child() -> "subprocess.Popen[str]":
    with suppress(IndexError):
        while (child := _idle.pop()).poll() is not None:
            _end(child)
        return child
    pipe = subprocess.PIPE
    # In a session of its own, it misses the Ctrl-C that cuts an answer short in `kiln chat`.
    return subprocess.Popen(
        module_command(__name__), stdin=pipe, stdout=pipe, text=True, start_new_session=True
    )


def _end(child: "subprocess.Popen[str]") -> None:
    with suppress(BrokenPipeError), child:
        child.kill()
    child.wait()


@atexit.register
def _end_idle() -> None:
    while _idle:
        _end(_idle.pop())


os.register_at_fork(after_in_child=_idle.clear)


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)


def _to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | str | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """The `tojson` of transformers, which escapes no HTML and keeps the order of keys."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


class _Generation(Extension):
    """The tag that marks text for training. It changes none of it, and is a scope of its own."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _environment() -> ImmutableSandboxedEnvironment:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _refuse
    return environment


@lru_cache(maxsize=8)
def _compiled(template: str) -> Template:
    return _environment().from_string(template)


def _answer(line: str) -> str | list[str]:
    question = json.loads(line)
    if "variables" not in question:
        return sorted(find_undeclared_variables(_environment().parse(question["template"])))
    now = datetime.fromisoformat(question["now"])
    text = _compiled(question["template"]).render(
        question["variables"], strftime_now=lambda format: now.strftime(format)
    )
    if len(text) > (most := _GROWTH * len(line) + _CHARACTERS):
        _refuse(f"it gives more than {most:,} characters")
    return text


def _serve() -> None:
    """Answer each line of stdin with a result and an error. The kernel ends a slow template."""
    resource.setrlimit(resource.RLIMIT_AS, (_MEMORY, _MEMORY))
    for line in sys.stdin:
        signal.setitimer(signal.ITIMER_PROF, _CPU_SECONDS)
        reply: tuple[object, str]
        try:
            reply = _answer(line), ""
        except MemoryError:
            reply = None, f"it needs more than {_MEMORY >> 20} MiB"
        except Exception as error:  # a template can raise anything
            reply = None, str(error)[:300] or type(error).__name__
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(reply), flush=True)


if __name__ == "__main__":
    _serve()
