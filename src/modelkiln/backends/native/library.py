"""Lowers the graph, and writes it as a shared library with machine code for its GPU."""

import os
import struct
import tempfile
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from modelkiln._util.linker import link
from modelkiln.backends.native.cpu import dispatch
from modelkiln.backends.native.cuda import nvrtc
from modelkiln.backends.native.graph.encoder import EncoderGraph
from modelkiln.backends.native.graph.functions import Graph
from modelkiln.backends.native.graph.signatures import add_metadata
from modelkiln.targets import Target
from modelkiln.tir import cpu_target, relax, tvm
from modelkiln.weights.design import Design

_SOURCE_FORMAT = struct.pack("<Q", 4) + b"cuda"
_LAUNCH_FUNCTIONS = ("TVMFFIHandleInitOnce", "TVMFFIEnvModLookupFromImports")


def tvm_target(target: Target) -> Any:
    if target.sm is None:
        host = cpu_target(target.cpu)
        return host.with_host(host)
    limits = {"max_num_threads": 1024, "max_threads_per_block": 1024, "thread_warp_size": 32}
    device = {"kind": "cuda", "arch": f"sm_{target.sm}", "max_shared_memory_per_block": 49152}
    return tvm.target.Target(device | limits, host={"kind": "llvm", "mtriple": target.triple})


def _with_cuda_graphs(module: Any, _context: Any) -> Any:
    """Makes a CUDA graph of the launches between two attentions, recorded when first run.

    Attention stays outside, since the cache gives it other arguments for each token. TVM's pass
    gets only the functions that are meant: it would keep the others' memory for good.
    """
    others = {
        name: function
        for name, function in module.functions.items()
        if isinstance(function, relax.Function) and "num_input" not in function.attrs
    }
    meant = tvm.IRModule({k: v for k, v in module.functions.items() if k not in others})
    with tvm.transform.PassContext(config={"relax.backend.use_cuda_graph": True}):
        rewritten = relax.transform.RewriteCUDAGraph()(meant)
    module.update(rewritten)
    return module


def lower(module: Any, target: Any, *rules: Any) -> Any:
    """Lowers a module to an executable, in which GPU kernels are still source text."""
    # With a driver present, TVM would otherwise compile them itself, for whatever GPU it finds.
    os.environ["TVM_COMPILE_FORCE_FALLBACK"] = "1"
    passes, schedule, capture = relax.transform, [], []
    if target.kind.name == "cuda":
        from tvm.s_tir import dlight

        rules += (dlight.gpu.GeneralReduction(), dlight.gpu.Fallback())
        schedule = [dlight.ApplyDefaultSchedule(*rules)]
        capture = [tvm.transform.module_pass(_with_cuda_graphs, opt_level=0)]
    pipeline = tvm.transform.Sequential(
        [
            *schedule,
            passes.ToNonDataflow(),
            passes.RemovePurityChecking(),
            passes.CallTIRRewrite(),
            passes.StaticPlanBlockMemory(),
            *capture,
            passes.LowerAllocTensor(),
            passes.KillAfterLastUse(),
            passes.LowerRuntimeBuiltin(),
            passes.VMShapeLower(),
            passes.AttachGlobalSymbol(),
        ]
    )
    # NVRTC unrolls a GPU's loops in less time than TVM takes to simplify each copy.
    unrolling = {"tirx.UnrollLoop": {"explicit_unroll": target.kind.name != "cuda"}}
    with tvm.transform.PassContext(config=unrolling):
        return relax.build(module, target, relax_pipeline=pipeline).mod


def _sized(data: bytes) -> bytes:
    return struct.pack("<Q", len(data)) + data


def _modules(executable: Any) -> list[Any]:
    return [executable, *(found for child in executable.imports for found in _modules(child))]


def cuda_sources(executable: Any) -> list[bytes]:
    return [m.inspect_source("cuda").encode() for m in _modules(executable) if m.kind == "cuda"]


def _with_cubins(blob: bytes, cubins: dict[bytes, bytes]) -> bytes:
    """Put machine code in the place of source text, in TVM's serialized modules.

    A CUDA module is its format, its table of kernels and its code, and it and each string in it
    follow their lengths. TVM can only make one that holds a cubin where there is a GPU driver.
    """
    body = blob[8:]
    for source, cubin in cubins.items():
        end = body.index(_sized(source)) + len(_sized(source))
        start = body.rindex(_SOURCE_FORMAT, 0, end - len(source))
        if body[start - 8 : start] != struct.pack("<Q", end - start):
            raise RuntimeError("this TVM serializes CUDA modules in an unknown way")
        kernels = body[start + len(_SOURCE_FORMAT) : end - len(_sized(source))]
        body = body[: start - 8] + _sized(_sized(b"cubin") + kernels + _sized(cubin)) + body[end:]
    return _sized(body)


def _write_pointers(folder: Path) -> Path:
    """Writes C source that fills the two pointers through which a library launches its kernels.

    TVM leaves them for the runtime to fill, and runtimes before 0.26 do not.
    """
    path = folder / "pointers.c"
    lines = (f"int {name}(void);\nint (*__{name})(void) = {name};\n" for name in _LAUNCH_FUNCTIONS)
    path.write_text("".join(lines), encoding="utf-8")
    return path


def export(executable: Any, target: Target, output: Path, threads: int) -> None:
    """Links an executable into a library. NVRTC compiles while LLVM writes the host's code."""
    with ThreadPoolExecutor(threads) as pool, tempfile.TemporaryDirectory() as folder:
        cubins = {
            source: pool.submit(nvrtc.compile_cubin, source, target)
            for source in cuda_sources(executable)
        }
        hosts = [module for module in _modules(executable) if module.kind == "llvm"]
        objects = [Path(folder) / f"{number}.o" for number in range(len(hosts) + 1)]
        for module, path in zip(hosts, objects, strict=False):
            module.write_to_file(str(path))
        pack_imports = tvm.get_global_func("runtime.ModulePackImportsToTensor")
        blob = pack_imports(executable).numpy().tobytes()
        blob = _with_cubins(blob, {source: cubin.result() for source, cubin in cubins.items()})
        triple = hosts[0].get_function("_get_target_string")()
        packed = tvm.get_global_func("codegen.codegen_blob")(blob, False, triple, "")
        packed.write_to_file(str(objects[-1]))
        if target.sm:
            objects.append(_write_pointers(Path(folder)))
        else:
            objects += dispatch.write_called(objects, target.cpu, Path(folder))
        link(objects, output, target.cpu)


def build(design: Design, target: Target, output: Path, threads: int) -> None:
    device = tvm_target(target)
    graph = (EncoderGraph if design.pooling else Graph)(design, device)
    export(lower(graph.module(), device), target, output, threads)


def build_kernels(
    makers: Mapping[str, Callable[[], Any]], target: Target, output: Path, threads: int
) -> None:
    """Writes a library of kernels alone, each of which is called by its name."""
    builder = relax.BlockBuilder()
    with tvm_target(target) as device:
        for name, make in makers.items():
            builder.add_func(make().with_attr("global_symbol", name), name)
    add_metadata(builder, {})  # a virtual machine needs some function of its own
    export(lower(builder.finalize(), device), target, output, threads)
