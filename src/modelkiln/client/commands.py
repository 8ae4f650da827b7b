"""Shell commands that a consumer can copy."""

import shlex
from pathlib import Path

from modelkiln.client.runtimes import ServingRuntime, cannot_load
from modelkiln.store.mlc_limits import cannot_compile, exact_context
from modelkiln.store.records import Library, Version
from modelkiln.targets import Target


def serve_commands(
    folder: Path,
    version: Version,
    library: Library | None,
    runtime: ServingRuntime | None = None,
    kiln: str = "kiln",
) -> dict[str, str]:
    """The commands that run a folder, each under its purpose. The last one serves."""
    # The default mode caps the context at 8,192. This one is what `memory` is estimated for.
    mlc = ["mlc_llm", "serve", str(folder), "--mode", "interactive"]
    if library is None:
        if cannot_compile(version):
            return {}
        if context := exact_context(version):
            chunk = min(context, version.limits.get("prefill_chunk_size", context))
            mlc += ["--overrides", f"context_window_size={context};prefill_chunk_size={chunk}"]
        return {"Serve it. mlc-llm first compiles a library on this device:": shlex.join(mlc)}
    if (target := Target.find(library.target)) is None:
        return {}
    device = "cuda" if target.sm else "cpu"
    mlc += ["--model-lib", str(folder / library.path), "--device", device]
    if library.compiler != "tvm":
        return {f"Serve it with {library.runtime}:": shlex.join(mlc)}
    chats = version.task == "chat"
    if (
        chats
        and not version.vision
        and runtime
        and runtime.engine
        and not cannot_load(runtime, library)
    ):
        return {f"Serve it with {runtime.label}:": shlex.join(mlc)}
    extra = "" if runtime and runtime.packages else ", with modelkiln's `serve` extra installed"
    return {
        f"Check it on this device{extra}:": shlex.join([kiln, "selftest", str(folder)]),
        **({"Talk to it:": shlex.join([kiln, "chat", str(folder)])} if chats else {}),
        "Serve it, with OpenAI's API:": shlex.join([kiln, "serve", str(folder)]),
    }
