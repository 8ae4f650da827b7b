"""mlc-llm, as a subprocess of the interpreter that KILN_MLC_PYTHON names."""

import json
import os
import re
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from modelkiln._util import text
from modelkiln._util.gpu import find_gpu
from modelkiln._util.isolate import describe_exit
from modelkiln.backends.mlc.externals import FASTER_TRANSFORMER
from modelkiln.backends.mlc.refusals import HOW_TO_GET
from modelkiln.backends.toolchain import Mlc
from modelkiln.errors import CheckError, InputError, KilnError
from modelkiln.runtime.chat.chat_config import CHAT_CONFIG
from modelkiln.runtime.shards import INDEX_NAMES
from modelkiln.settings import Settings
from modelkiln.targets import Target

BRIDGE = Path(__file__).with_name("bridge.py")
OPTIONS = "flashinfer=0;cublas_gemm=1;faster_transformer=0;cudagraph=1;cutlass=1"
"""mlc-llm's O2 without FlashInfer, which compiles for the builder's GPU, or silently not at all."""
_TOOLKIT = Path("/usr/local/cuda")
_DRIVER_STUB = _TOOLKIT / "lib64/stubs/libcuda.so"
_COLOUR = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]")


@contextmanager
def _environment() -> Iterator[dict[str, str]]:
    """mlc-llm's variables. Its CUDA wheels import only beside a driver, or a stub of one."""
    gpu = find_gpu()  # first, since it can add to the library path
    environment = {k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "MLC_MULTI_ARCH")}
    # TVM runs only an nvcc that is on the PATH.
    environment["PATH"] = os.pathsep.join([*os.get_exec_path(), str(_TOOLKIT / "bin")])
    with tempfile.TemporaryDirectory() as folder:
        if _DRIVER_STUB.exists() and gpu is None:
            Path(folder, "libcuda.so.1").symlink_to(_DRIVER_STUB)
            environment["LD_LIBRARY_PATH"] = ":".join(
                filter(None, [os.environ.get("LD_LIBRARY_PATH"), folder])
            )
        yield environment


def _last_words(output: bytes | None) -> str:
    """The end of mlc-llm's output, and its last error, which TVM can follow with pages of IR."""
    said = _COLOUR.sub("", (output or b"").decode(errors="replace"))
    errors = re.findall(r"^[\w.]*Error: .*", said[:-1500], re.MULTILINE)
    return "".join(f"{line[:500]}\n...\n" for line in errors[-1:]) + said[-1500:]


def _run(
    settings: Settings,
    command: str,
    *arguments: object,
    timeout: float | None = None,
    environment: dict[str, str] | None = None,
) -> str:
    python = settings.mlc_python
    if python is None:
        raise InputError(f"This needs mlc-llm. {HOW_TO_GET}.")
    try:
        with _environment() as inherited:
            done = subprocess.run(
                [python, BRIDGE, command, *map(str, arguments)],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                env=inherited | (environment or {}),
                timeout=timeout,
                check=False,
            )
    except OSError as error:
        raise InputError(
            f"KILN_MLC_PYTHON ({python}) cannot be run: {error.strerror}. {HOW_TO_GET}."
        ) from None
    except subprocess.TimeoutExpired as error:
        output = _last_words(error.stdout)
        raise KilnError(
            f"mlc-llm's {command} did not finish in {timeout:.0f} s; its engine waits forever when "
            f"loading fails. If it is only slow, raise KILN_CHECK_TIMEOUT.\n{output}"
        ) from None
    output = _last_words(done.stdout)
    if done.returncode:
        # Python's own errors would come again. A kill or a crash may not.
        kind = (
            InputError
            if done.returncode in (1, 2) and "out of memory" not in output.lower()
            else KilnError
        )
        advice = f" {HOW_TO_GET}." if command == "describe" else ""
        raise kind(
            f"mlc-llm's {command} {describe_exit(done.returncode)}.{advice} It said:\n{output}"
        )
    return output


def _ask(settings: Settings, command: str, request: object = None) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        reply = Path(folder) / "reply.json"
        output = _run(settings, command, reply, json.dumps(request), timeout=settings.check_timeout)
        if not reply.exists():
            raise InputError(
                f"mlc-llm's {command} gave no result. Check KILN_MLC_PYTHON. It said:\n{output}"
            )
        return json.loads(reply.read_text())


def describe(settings: Settings) -> Mlc:
    return Mlc.model_validate(_ask(settings, "describe", FASTER_TRANSFORMER) | {"options": OPTIONS})


def lacking(settings: Settings, functions: list[str]) -> list[str]:
    """The functions among these that mlc-llm's runtime does not have."""
    return list(_ask(settings, "lacking", functions)) if functions else []


def gen_config(
    settings: Settings, source: Path, quantization: str, template: str, overrides: dict[str, int]
) -> dict[str, Any]:
    flags = [f"--{key.replace('_', '-')}={value}" for key, value in overrides.items()]
    with tempfile.TemporaryDirectory() as folder:
        options = [f"--quantization={quantization}", f"--conv-template={template}", *flags]
        output = _run(
            settings, "gen_config", source / "config.json", *options, f"--output={folder}"
        )
        if not Path(folder, CHAT_CONFIG).exists():
            raise CheckError(f"mlc-llm's gen_config wrote no {CHAT_CONFIG}. It said:\n{output}")
        return text.read_json(Path(folder, CHAT_CONFIG))


def convert_weight(
    settings: Settings, source: Path, weights: list[str], quantization: str, folder: Path
) -> list[Path]:
    """Convert weights, and return their files. Left to guess, mlc-llm would prefer pickles."""
    safe = weights[0].endswith(".safetensors")
    # It writes an index beside a single file of weights, so it gets a folder of links.
    with tempfile.TemporaryDirectory() as links:
        for file in source.iterdir():
            Path(links, file.name).symlink_to(file.absolute())
        where, form = Path(links), "huggingface-safetensor" if safe else "huggingface-torch"
        if quantization == "q4f16_autoawq":
            where, form = where / weights[0], "awq"
        options = [f"--quantization={quantization}", f"--source={where}", f"--source-format={form}"]
        output = _run(
            settings, "convert_weight", source / "config.json", *options, f"--output={folder}"
        )
    written = next((folder / name for name in INDEX_NAMES if (folder / name).exists()), None)
    if written is None:
        raise CheckError(
            f"mlc-llm's convert_weight exited with 0 but wrote no weight index. It said:\n{output}"
        )
    index = text.read_json(written)
    shards = {folder / shard["dataPath"]: shard["nbytes"] for shard in index["records"]}
    if not shards or any(
        not path.exists() or path.stat().st_size != size for path, size in shards.items()
    ):
        raise CheckError(
            f"mlc-llm's convert_weight left shards missing or short. It said:\n{output}"
        )
    for name in INDEX_NAMES:
        text.write_json(folder / name, index)
    return [*shards, *(folder / name for name in INDEX_NAMES)]


def compile_library(
    settings: Settings, config: Path, overrides: dict[str, int], target: Target, output: Path
) -> None:
    """Compile a library, which masks the tokens past the config's `active_vocab_size`."""
    device: dict[str, object] = {"kind": "llvm", "mtriple": target.triple}
    if target.sm:
        limits = {"max_threads_per_block": 1024, "max_num_threads": 1024, "thread_warp_size": 32}
        device = {
            "kind": "cuda",
            "arch": f"sm_{target.sm}",
            "max_shared_memory_per_block": 49152,
            **limits,
        }
    changes = ";".join(f"{key}={value}" for key, value in overrides.items())
    options = [
        f"--device={json.dumps(device)}",
        f"--host={target.triple}",
        f"--overrides={changes}",
    ]
    environment = {"MLC_MULTI_ARCH": str(target.sm)} if target.sm else None
    _run(
        settings,
        "compile",
        config,
        *options,
        f"--opt={OPTIONS}",
        f"--output={output}",
        environment=environment,
    )


def run_library(
    settings: Settings, command: str, folder: Path, library: Path, target: Target, **request: object
) -> Any:
    device = "cuda" if target.sm else "cpu"
    return _ask(
        settings,
        command,
        {"folder": str(folder), "library": str(library), "device": device, **request},
    )
