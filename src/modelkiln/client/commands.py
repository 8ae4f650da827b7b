"""Shell commands that a consumer can copy."""

import shlex
from pathlib import Path

from modelkiln.store.records import Library
from modelkiln.targets import Target


def serve_commands(folder: Path, library: Library | None) -> dict[str, str]:
    """Each command, by what it is for."""
    serve = ["mlc_llm", "serve", str(folder)]
    if library is None:
        return {"Serve it. mlc-llm first compiles a library on this device:": shlex.join(serve)}
    serve += [
        "--model-lib",
        str(folder / library.path),
        "--device",
        "cuda" if Target.parse(library.target).sm else "cpu",
    ]
    if library.compiler == "mlc":
        return {f"Serve it with {library.runtime}:": shlex.join(serve)}
    return {
        "Try it:": shlex.join(["kiln", "chat", str(folder), "Hello!"]),
        f"Serve it with an mlc-llm that runs on {library.runtime}:": shlex.join(serve),
    }
