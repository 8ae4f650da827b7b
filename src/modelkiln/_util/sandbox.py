"""Renders a stranger's Jinja template, with the functions that transformers gives one.

Jinja's sandbox keeps it from Python's objects, and a process of its own from our time and memory.
"""

import json
import resource
from dataclasses import dataclass
from datetime import date
from functools import partial
from typing import Any, NoReturn

from modelkiln._util.isolate import isolated
from modelkiln.errors import KilnError

DATE = date(2024, 7, 26)
"""Stands for today, so that one template always gives one result."""
_CPU_SECONDS, _MEMORY, _CHARACTERS = 5, 2**30, 100_000


@dataclass(frozen=True)
class Rendering:
    text: str | None
    """None if the template raised an error."""
    error: str = ""
    dates: tuple[str, ...] = ()
    """The formats in which it asked for today."""


def render(template: str, cases: list[dict[str, Any]]) -> list[Rendering]:
    try:
        return isolated(partial(_render_all, template, cases), "It")
    except KilnError:
        cause = f"it needs more than {_CPU_SECONDS} s or {_MEMORY >> 20} MiB"
        return [Rendering(None, cause)] * len(cases)


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)


def _render_all(template: str, cases: list[dict[str, Any]]) -> list[Rendering]:
    from jinja2 import nodes
    from jinja2.ext import Extension, loopcontrols
    from jinja2.parser import Parser
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    class Generation(Extension):
        """This tag marks text for training, and changes none of it."""

        tags = {"generation"}  # noqa: RUF012

        def parse(self, parser: Parser) -> list[nodes.Node]:
            next(parser.stream)
            return parser.parse_statements(("name:endgeneration",), drop_needle=True)

    for limit, most in ((resource.RLIMIT_CPU, _CPU_SECONDS), (resource.RLIMIT_AS, _MEMORY)):
        resource.setrlimit(limit, (most, most))
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[Generation, loopcontrols]
    )
    environment.filters["tojson"] = partial(json.dumps, ensure_ascii=False)
    compiled, renderings = None, []
    for variables in cases:
        dates: list[str] = []

        def today(form: str, asked: list[str] = dates) -> str:
            asked.append(form)
            return DATE.strftime(form)

        try:
            compiled = compiled or environment.from_string(template)
            text = compiled.render(variables, raise_exception=_refuse, strftime_now=today)
            if len(text) > _CHARACTERS:
                _refuse(f"it gives more than {_CHARACTERS:,} characters")
            renderings.append(Rendering(text, dates=tuple(dates)))
        except Exception as error:  # a template can raise anything
            renderings.append(Rendering(None, str(error)[:200] or type(error).__name__))
    return renderings
