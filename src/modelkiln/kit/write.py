"""Writes a GPU kit."""

import logging
import shutil
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from functools import partial
from importlib import metadata
from pathlib import Path

import modelkiln
from modelkiln._util import text
from modelkiln._util.isolate import isolated
from modelkiln.backends import cubin
from modelkiln.backends.base import CompileInput, Compiler
from modelkiln.backends.choose import choose_compiler, local_toolchain
from modelkiln.errors import InputError
from modelkiln.kit import CONTENTS, models
from modelkiln.kit.attention import Heads
from modelkiln.kit.encoders import POOLING
from modelkiln.kit.timing import Kernels, Layer
from modelkiln.libtvm import loading
from modelkiln.quantization.plain import convert
from modelkiln.settings import Settings
from modelkiln.source import open_source
from modelkiln.targets import Target
from modelkiln.weights.change_of_basis import ChangeOfBasis
from modelkiln.weights.formats import FORMATS
from modelkiln.weights.tower import convert_tower

log = logging.getLogger(__name__)

SIZES = {"qkv": (6144, 4096), "out": (4096, 4096), "up": (28672, 4096), "down": (4096, 14336)}
"""The rows and columns of a layer of Llama 3.1 8B."""
ATTENTIONS = [
    Heads("llama", 32, 8, 128),
    Heads("smollm", 32, 32, 64),
    Heads("gemma2", 16, 8, 256, window=4096, cap=50.0),
    Heads("float32", 32, 8, 128, "float32"),
]
CONTEXTS, VOCAB_SIZE = [128, 1024, 8192], 128_256
_RUNTIME = (loading.FFI, loading.RUNTIME, loading.CUDA_BACKEND, *loading.CUDART.values())
_WHEELS = ("apache-tvm", "apache-tvm-ffi", "nvidia-cuda-runtime", "nvidia-cuda-runtime-cu12")
_MAIN = """\
import sys
from pathlib import Path

if sys.version_info < (3, 10):
    sys.exit("This kit needs Python 3.10 or later.")
try:
    from modelkiln.kit.run import main
except ModuleNotFoundError as error:
    sys.exit(f"{error}. Install numpy.")

sys.exit(main(Path(__file__).resolve().parent))
"""


def _runtime_files(target: Target, packages: Path | None) -> dict[str, Path]:
    found = {}
    for name in _RUNTIME:
        path = loading.find(name, [str(packages)] if packages else [])
        if path is None or cubin.library_cpu(path.read_bytes()) != target.cpu:
            wheels = " ".join(f"{wheel}=={metadata.version(wheel)}" for wheel in _WHEELS)
            platforms = " ".join(f"--platform manylinux{v}_{target.cpu}" for v in ("_2_28", "2014"))
            raise InputError(
                f"A kit for {target.cpu} needs {name} for that CPU. Run `pip install --no-deps "
                f"--target FOLDER {platforms} {wheels}`, and give --packages FOLDER."
            )
        found[name] = path
    return found


def _layers() -> list[Layer]:
    layers = []
    for quantization, form in FORMATS.items():
        dtypes = [form.code_dtype, form.dtype] if form.bits else [form.dtype]
        for name, size in SIZES.items():
            weights = zip(dtypes, form.shapes(*size) if form.bits else [size], strict=True)
            layers.append(Layer(quantization, name, *size, form.dtype, list(weights)))
    return layers


def build_kernels(timed: Kernels, target: Target, output: Path, threads: int) -> None:
    from modelkiln.kit import kernels

    kernels.build(timed, target, output, threads)


def _copy_programs(kit: Path, runtime: dict[str, Path]) -> None:
    source = Path(modelkiln.__file__).parent
    copies = runtime | {str(p.relative_to(source.parent)): p for p in source.rglob("*.py")}
    for wheel in _WHEELS:
        for file in metadata.files(wheel) or []:
            if ".dist-info" in file.parts[0] and file.name.upper().startswith(("LICEN", "NOTICE")):
                copies[f"licences/{wheel}/{file.name}"] = Path(file.locate())
    for name, path in copies.items():
        (kit / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, kit / name)
    (kit / "__main__.py").write_text(_MAIN, encoding="utf-8")


def _fill(kit: Path, scratch: Path, target: Target, compiler: Compiler) -> dict[str, object]:
    """Writes the kit's models and timed kernels, and returns their entries for kit.json."""
    settings = compiler.settings
    libraries = {"cuda.so": target, "cpu.so": Target(target.cpu)}
    timed = Kernels(_layers(), ATTENTIONS, CONTEXTS, VOCAB_SIZE)
    jobs: list[Callable[[], object]] = []
    (kit / "kernels").mkdir(parents=True)
    for file, device in libraries.items():
        call = partial(build_kernels, timed, device, kit / "kernels" / file, settings.thread_count)
        jobs.append(partial(isolated, call, "Compiling the timed kernels"))
    for name, (config, quantization) in models.MODELS.items():
        folder = kit / "models" / name
        folder.mkdir(parents=True)
        source = open_source(str(models.write_source(scratch / name, config)))
        design = models.design_of(name)
        if design.pooling:
            text.write_json(folder / POOLING, asdict(design.pooling))
        if design.lora:
            models.write_adapters(folder, design.transformer)
        convert(
            design.transformer, source.tensors(), quantization, folder, settings, bits=design.bits
        )
        if design.tower:
            convert_tower(design, source.tensors(), ChangeOfBasis(), folder, settings.cache)
        inputs = CompileInput(design, folder, {})
        for file, device in libraries.items():
            jobs.append(partial(compiler.compile, inputs, device, folder / file))
    pool = ThreadPoolExecutor(settings.thread_count)
    try:
        for number, _ in enumerate(pool.map(lambda job: job(), jobs), 1):
            log.info("Compiled %d of %d libraries.", number, len(jobs))
    finally:
        pool.shutdown(cancel_futures=True)
    return {"models": list(models.MODELS), "kernels": asdict(timed)}


def write_kit(output: Path, target: Target, packages: Path | None, settings: Settings) -> int:
    """Writes a kit and returns its size. `packages` has the runtimes for another CPU."""
    if not target.sm:
        raise InputError(f"A kit is for a GPU. Give a target such as {target.cpu}-cu126-sm80.")
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise InputError(f"{output} is not an empty folder. Choose a new one.")
    compiler = choose_compiler(target, "tvm", local_toolchain(settings), settings)
    runtime = _runtime_files(target, packages)
    output = output.resolve()
    output.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".kiln-", dir=output.parent) as scratch:
        kit = Path(scratch, "kit")
        contents = {"target": str(target), **_fill(kit, Path(scratch), target, compiler)}
        _copy_programs(kit, runtime)
        files = sorted(path for path in kit.rglob("*") if path.is_file())
        hashes = {str(p.relative_to(kit)): text.file_sha256(p) for p in files if p.suffix != ".py"}
        text.write_json(kit / CONTENTS, contents | {"files": hashes})
        total = sum(path.stat().st_size for path in files)
        kit.rename(output)
    return total
