"""The commands that serve and test a pulled model. They need the `serve` extra."""

import signal
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from modelkiln._util.text import size
from modelkiln.cli.consuming import PublicKeyOption
from modelkiln.cli.context import read_settings
from modelkiln.cli.delivering import target_names
from modelkiln.cli.output import JsonOption, print_json, print_table
from modelkiln.errors import InputError


def _as_of_now(folder: Path) -> Path:
    """A folder with its link resolved, since `kiln sync` may move that while a model loads."""
    return folder.resolve() if folder.is_symlink() and folder.exists() else folder


FolderArgument = Annotated[
    Path, typer.Argument(metavar="DIR", help="A pulled folder.", callback=_as_of_now)
]
LibraryOption = Annotated[
    str | None, typer.Option(metavar="T", help="The library to run. By default the best that fits.")
]
AdapterOption = Annotated[
    str | None, typer.Option(metavar="NAME", help="The adapter that answers. By default none.")
]
NoSpeculationOption = Annotated[
    bool,
    typer.Option("--no-speculation", help="Decode one token a step. The answers are the same."),
]


def wanted_target(target: str | None) -> str | None:
    return target_names([target])[0] if target else None


def serve(
    folders: Annotated[
        list[Path],
        typer.Argument(
            metavar="DIR...", help="Pulled folders, or `DIR/NAME/current`, which SIGHUP reloads."
        ),
    ],
    host: Annotated[
        str, typer.Option(metavar="H", help="The address to listen on. By default 127.0.0.1.")
    ] = "127.0.0.1",
    port: Annotated[
        int, typer.Option(metavar="P", min=0, max=65535, help="0 takes any that is free.")
    ] = 8000,
    api_key: Annotated[
        str | None,
        typer.Option(metavar="KEY", help="Refuse requests without it. By default KILN_API_KEY."),
    ] = None,
    no_api_key: Annotated[
        bool,
        typer.Option("--no-api-key", help="Serve anyone, on an address other than loopback."),
    ] = False,
    allow_origin: Annotated[
        list[str] | None,
        typer.Option(
            metavar="ORIGIN",
            help="Let web pages from there, as in http://localhost:3000, use it. Can be repeated.",
        ),
    ] = None,
    batch: Annotated[
        int, typer.Option(metavar="N", min=1, max=128, help="Requests that are answered at once.")
    ] = 8,
    queue: Annotated[
        int, typer.Option(metavar="N", min=0, help="Requests that may wait. More are refused.")
    ] = 32,
    cache_tokens: Annotated[
        int,
        typer.Option(
            metavar="N", min=2, help="Tokens in the KV cache, which the running requests share."
        ),
    ] = 8192,
    no_prefix_cache: Annotated[
        bool, typer.Option("--no-prefix-cache", help="Prefill every prompt from its start.")
    ] = False,
    no_speculation: NoSpeculationOption = False,
    client_timeout: Annotated[
        int,
        typer.Option(
            metavar="SECONDS",
            min=1,
            max=86400,
            help="How long a client may take to send a request, or go without reading.",
        ),
    ] = 30,
    drain_timeout: Annotated[
        int,
        typer.Option(
            metavar="SECONDS",
            min=0,
            max=86400,
            help="How long running answers may take to end, before a reload or a stop.",
        ),
    ] = 600,
    target: LibraryOption = None,
    public_key: PublicKeyOption = None,
) -> None:
    """Serve pulled folders with OpenAI's API. It prints the API's address once it answers."""
    from modelkiln.client.sync.slot import is_current_link

    if any(map(is_current_link, folders)):  # until the server listens for it, before it loads
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
    from modelkiln.runtime.serve import server
    from modelkiln.runtime.serve.access import parse_origin
    from modelkiln.runtime.serve.options import Options

    settings = read_settings(public_key)
    if api_key is None and settings.api_key:
        api_key = settings.api_key.get_secret_value()
    if api_key is not None and not (api_key := api_key.strip()):
        raise InputError("The API key is empty. Give one, or leave it out.")
    if api_key and no_api_key:
        raise InputError("There is an API key, and --no-api-key too. Leave one of them out.")
    options = Options(
        host=host,
        port=port,
        api_key=api_key,
        no_api_key=no_api_key,
        allowed_origins=list(map(parse_origin, allow_origin or [])),
        target=wanted_target(target),
        public_key=settings.public_key,
        batch=batch,
        queue=queue,
        cache_tokens=cache_tokens,
        prefix_cache=not no_prefix_cache,
        speculation=not no_speculation,
        client_timeout=client_timeout,
        drain_timeout=drain_timeout,
        load_timeout=settings.check_timeout,
        threads=settings.thread_count,
    )
    server.serve(folders, options, lambda address: print(address, flush=True))


def selftest(
    folder: FolderArgument,
    target: LibraryOption = None,
    public_key: PublicKeyOption = None,
    as_json: JsonOption = False,
) -> None:
    """Run a pulled library on this device, against the results that its build recorded."""
    from modelkiln.runtime.selftest import selftest as run

    settings = read_settings(public_key)
    report = run(folder, wanted_target(target), settings, settings.public_key)
    if as_json:
        print_json(asdict(report))
        return
    on_gpu = "" if report.gpu_memory is None else f", and {size(report.gpu_memory)} of the GPU's"
    error = "none in the answer, which is all that this version recorded"
    if report.logit_error is not None:
        error = f"{report.logit_error:.2%} of the recorded {report.against}"
        error += "" if report.kl is None else f", and a KL of {report.kl:.4f}"
    speeds = {
        "prefill": report.prefill_tokens_per_second,
        "decode": report.decode_tokens_per_second,
    }
    rows = {
        "library": f"{report.target}, on this {report.device}",
        "error": error,
        **{work: f"{speed:.1f} tokens a second" for work, speed in speeds.items() if speed},
        "memory": size(report.peak_memory) + on_gpu,
    }
    print_table(("Passed", ""), rows.items())


COMMANDS = (selftest, serve)
