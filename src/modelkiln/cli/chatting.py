"""The command that chats with a pulled model. It needs the `serve` extra."""

import io
import sys
from collections.abc import Generator
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from pydantic import ValidationError

from modelkiln.cli.consuming import PublicKeyOption
from modelkiln.cli.context import read_settings
from modelkiln.cli.output import printable, say
from modelkiln.cli.serving import (
    AdapterOption,
    FolderArgument,
    LibraryOption,
    NoSpeculationOption,
    wanted_target,
)
from modelkiln.errors import InputError
from modelkiln.manifest.sampling import Sampling

if TYPE_CHECKING:
    from modelkiln.runtime.chat.reasoning import Delta
    from modelkiln.runtime.conversation import Conversation


def _sampling_option(key: str) -> object:
    return typer.Option(help=f"{Sampling.model_fields[key].description} By default the version's.")


def _print(pieces: Generator["Delta", None, None]) -> None:
    """Print an answer as it comes, with its thinking on stderr."""
    thinking = False
    with closing(pieces):
        for reasoning, content in pieces:
            print(printable(reasoning), end="", file=sys.stderr, flush=True)
            thinking = thinking or bool(reasoning)
            if thinking and content:
                print("\n", file=sys.stderr, flush=True)
                thinking = False
            print(printable(content), end="", flush=True)
    print(flush=True)


def _sampling(as_json: str, **options: float | None) -> Sampling:
    try:
        given = Sampling.model_validate_json(as_json).given()
    except ValidationError as error:
        first = error.errors()[0]
        where = ": ".join(["--sampling", *map(str, first["loc"])])
        raise InputError(f"{where}: {first['msg']}. Correct it.") from None
    given |= {key: value for key, value in options.items() if value is not None}
    return Sampling.read(given, "The options")


def _converse(conversation: "Conversation") -> None:
    at_terminal = sys.stdin.isatty()
    if isinstance(sys.stdin, io.TextIOWrapper) and not at_terminal:
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="surrogateescape", newline=None)
    if at_terminal:
        import readline  # noqa: F401 (it gives `input` editing and history)

        say("Ctrl-C stops an answer, /reset starts afresh, and Ctrl-D leaves.")
    while True:
        try:
            line = input("> " if at_terminal else "").strip()
        except EOFError:
            return
        try:
            if line == "/reset":
                conversation.turns.clear()
            elif line:
                _print(conversation.ask(line))
        except KeyboardInterrupt:
            if not at_terminal:
                raise
            print()
        except InputError as error:
            if not at_terminal:
                raise
            say(f"error: {error}")


def chat(
    folder: FolderArgument,
    prompt: Annotated[
        str | None,
        typer.Argument(metavar="[PROMPT]", help="Without one, each line of stdin is a turn."),
    ] = None,
    image: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE", help="A PNG, JPEG or WebP to ask about. Can be repeated."),
    ] = None,
    adapter: AdapterOption = None,
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="The system message.")] = None,
    max_tokens: Annotated[
        int | None,
        typer.Option(min=1, help="The longest answer. By default the version's, or 256."),
    ] = None,
    temperature: Annotated[float | None, _sampling_option("temperature")] = None,
    top_k: Annotated[int | None, _sampling_option("top_k")] = None,
    top_p: Annotated[float | None, _sampling_option("top_p")] = None,
    min_p: Annotated[float | None, _sampling_option("min_p")] = None,
    repetition_penalty: Annotated[float | None, _sampling_option("repetition_penalty")] = None,
    sampling: Annotated[
        str, typer.Option(metavar="JSON", help="Any sampling parameters, as a task gives them.")
    ] = "{}",
    seed: Annotated[int | None, typer.Option(min=0, help="Makes sampling repeatable.")] = None,
    no_speculation: NoSpeculationOption = False,
    target: LibraryOption = None,
    public_key: PublicKeyOption = None,
) -> None:
    """Print a model's answer to one question, or hold a conversation."""
    from modelkiln.runtime.conversation import Conversation

    settings = read_settings(public_key)
    conversation = Conversation(
        folder,
        wanted_target(target),
        settings.public_key,
        system=system,
        sampling=_sampling(
            sampling,
            max_new_tokens=max_tokens,
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            min_p=min_p,
            repetition_penalty=repetition_penalty,
        ),
        seed=seed,
        threads=settings.thread_count,
        only_question=prompt,
        speculation=not no_speculation,
        adapter=adapter,
        images=image or (),
    )
    if prompt is None:
        _converse(conversation)
    else:
        _print(conversation.ask(prompt))


COMMANDS = (chat,)
