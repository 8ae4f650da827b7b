"""The command that runs cases on a pulled model. It needs the `serve` extra."""

import json
import sys
import tempfile
from collections.abc import Iterator
from typing import IO, TYPE_CHECKING, Annotated, Any

import typer

from modelkiln.cli.consuming import PublicKeyOption
from modelkiln.cli.context import read_settings
from modelkiln.cli.output import JsonOption, print_lines
from modelkiln.cli.serving import AdapterOption, FolderArgument, LibraryOption, wanted_target
from modelkiln.errors import CheckError

if TYPE_CHECKING:
    from modelkiln.cases.grading import Answer
    from modelkiln.cases.schema import Case

_Answers = Iterator["tuple[Case, Answer]"]


def _graded(answers: _Answers, total: int) -> Iterator[dict[str, Any]]:
    """Each case as `--json` has it, with a progress bar on stderr."""
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    from modelkiln.cases.grading import faults
    from modelkiln.cases.results import shown_prompt

    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    console = Console(stderr=True)
    with Progress(*columns, console=console, redirect_stdout=sys.stdout.isatty()) as progress:
        for case, answer in progress.track(answers, total, description="Cases"):
            found = faults(answer, case.expect)
            yield {
                "id": case.label,
                "prompt": shown_prompt(case),
                "passed": not found,
                "faults": found,
                "answer": answer.content,
                "tool_calls": [call.model_dump() for call in answer.tool_calls],
            }


def _print_json(head: dict[str, Any], cases: IO[str]) -> None:
    """Print an object whose `cases` are the lines of a file, with one of them in memory."""
    print(json.dumps(head).removesuffix("}") + ', "cases": [')
    for number, line in enumerate(cases):
        print("," if number else " ", line, end="")
    print("]}")


def evaluate(
    folder: FolderArgument,
    file: Annotated[
        str,
        typer.Argument(metavar="FILE", help="Cases in JSONL or CSV: a path, or s3://bucket/key."),
    ],
    min_pass_rate: Annotated[
        float,
        typer.Option(metavar="SHARE", min=0, max=1, help="Exit with 2 if fewer than this pass."),
    ] = 0,
    adapter: AdapterOption = None,
    target: LibraryOption = None,
    public_key: PublicKeyOption = None,
    as_json: JsonOption = False,
) -> None:
    """Run cases on a pulled model, and show those that fail and the pass rate."""
    from modelkiln._util.statistics import wilson_interval
    from modelkiln.cases.case_set import CaseSet
    from modelkiln.runtime.answering import answer_cases
    from modelkiln.runtime.case_prompt import open_format, require_askable
    from modelkiln.runtime.folder import check_folder
    from modelkiln.store.case_records import pass_rate_in_words

    settings = read_settings(public_key)
    total, passed = len(cases := CaseSet(file, settings, adapter=adapter)), 0
    record, library = checked = check_folder(folder, wanted_target(target), settings.public_key)
    dialogue = open_format(folder, adapters := checked.only_adapter(adapter))
    longest = require_askable(cases, dialogue, dialogue.context)
    with tempfile.TemporaryFile("w+", dir=settings.scratch) as kept:
        answers = answer_cases(folder, library, cases, longest, settings, adapters)
        for case in _graded(answers, total):
            passed += case["passed"]
            if as_json:
                print(json.dumps(case), file=kept)
            elif not case["passed"]:
                calls = [f"{call['name']}({call['arguments']})" for call in case["tool_calls"]]
                print_lines("", f"{case['id']}: it {' and '.join(case['faults'])}")
                print_lines("  ", f"Prompt: {case['prompt']}")
                print_lines("  ", " ".join(["Answer:", case["answer"].strip(), *calls]))
        kept.seek(0)
        if as_json:
            head = {"name": record.name, "version": record.version, "target": str(library)}
            counts = {"passed": passed, "total": total, "interval": wilson_interval(passed, total)}
            _print_json(head | counts, kept)
        else:
            print(f"Passed {pass_rate_in_words(passed, total)}.")
    if passed / total < min_pass_rate:
        raise CheckError(f"That is below --min-pass-rate {min_pass_rate:g}.")


COMMANDS = (evaluate,)
