"""Writes the command reference and the JSON Schemas. With --check, says if they are stale."""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import typer

from modelkiln.cli import app
from modelkiln.manifest.schema import ManifestFile
from modelkiln.settings import Settings
from modelkiln.store.records import Index

DOCS = Path(__file__).parents[1] / "docs"
DIALECT = {"$schema": "https://json-schema.org/draft/2020-12/schema"}


def commands() -> Iterator[str]:
    group: Any = typer.main.get_command(app)
    yield "# Commands and settings\n\n<!-- Written by `make docs`. -->\n"
    yield (
        "Data goes to stdout, and progress to stderr. Exit 0 is success, 2 is input that retrying "
        "cannot mend, and 1 is anything else.\n"
    )
    for name, command in group.commands.items():
        options = [p for p in command.params if p.param_type_name == "option"]
        usage = [p.metavar for p in command.params if p not in options]
        usage += [f"{p.opts[0]} {p.metavar}" for p in options if p.required]
        yield f"## {' '.join(['kiln', name, *usage])}\n\n{command.help}\n"
        yield "| Argument | Meaning |\n|---|---|"
        for param in (param for param in command.params if param.help):
            value = "" if getattr(param, "is_flag", False) else param.metavar or param.name.upper()
            label = f"{param.opts[0]} {value}".strip() if param in options else value
            shown = type(param.default) in (int, float)
            yield f"| `{label}` | {param.help}{f' By default {param.default}.' * shown} |"
        yield ""


def settings() -> Iterator[str]:
    yield "## Settings\n\nEach is an environment variable.\n"
    yield "| Variable | Default | Meaning |\n|---|---|---|"
    for name, field in Settings.model_fields.items():
        known = not field.default_factory and field.default is not None
        value = (
            field.default
            if isinstance(field.default, str) or not known
            else json.dumps(field.default)
        )
        meaning = " ".join(str(field.description).split())
        yield f"| `KILN_{name.upper()}` | {f'`{value}`' * known} | {meaning} |"


def pages() -> dict[Path, str]:
    schemas = {"manifest": ManifestFile.model_json_schema(), "index": Index.model_json_schema()}
    return {
        DOCS / "reference.md": "\n".join([*commands(), *settings(), ""]),
        **{
            DOCS / "schemas" / f"{name}.json": json.dumps(DIALECT | schema, indent=2) + "\n"
            for name, schema in schemas.items()
        },
    }


if __name__ == "__main__":
    for path, content in pages().items():
        if sys.argv[1:] != ["--check"]:
            path.parent.mkdir(exist_ok=True)
            path.write_text(content)
        elif path.read_text() != content:
            sys.exit(f"{path.name} is stale. Run `make docs`.")
