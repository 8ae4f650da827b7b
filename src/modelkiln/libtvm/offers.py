"""What a runtime offers. It is asked, since one version string has named many different builds.

A library's `needs` are these words, or the names of the runtime's functions.
"""

import json
import mmap
import re
import subprocess
import sys
from collections.abc import Collection
from importlib import import_module, metadata, util
from pathlib import Path
from typing import Any

from modelkiln.errors import InputError
from modelkiln.libtvm import ffi, loading
from modelkiln.libtvm.sources import sources_digest

FFI, OLD_ABI, VM, CUDA, POINTERS = "tvm-ffi", "old-abi", "tirx-vm", "cuda", "ffi-pointers"
RELEASE_0_3 = "modelkiln-0.3"
"""A need that is met by knowing this word. An earlier `kiln serve` would answer with the base model
whichever adapter it was asked for, and knows no images or vectors, so it must leave those out."""
OUR_ENGINE, STATE_CHECKPOINTS = "modelkiln-engine", "state-checkpoints"
OF_OUR_ENGINE = frozenset({OUR_ENGINE, STATE_CHECKPOINTS})
"""The needs of a library without functions for MLC's engine, and of one with recurrent layers.
MLC's prefix cache would fork those with the state at the parent's end, and answer wrongly."""
MEANINGS = {
    OUR_ENGINE: "modelkiln's own engine, `kiln serve`",
    STATE_CHECKPOINTS: "a prefix cache that restores a recurrent state, as `kiln serve`'s does",
    FFI: "the tvm-ffi interface of TVM 0.22 and later",
    OLD_ABI: "the interface that TVM had before tvm-ffi",
    VM: "the KV cache and virtual machine of TVM from May 2026 to 0.27",
    CUDA: "a CUDA backend",
    POINTERS: "a new build, or else the runtime of TVM 0.26 or later",
}
VM_FUNCTIONS = """
    alloc_shape_heap alloc_storage alloc_tensor attention_kv_cache_attention_with_fused_qkv
    attention_kv_cache_get_query_positions check_shape_info check_tensor_info check_tuple_info copy
    make_shape make_tuple match_shape null_value paged_attention_kv_cache_create reshape
    tuple_getitem
""".split()
"""The builtins that our libraries call, less those of CUDA graphs, which all CUDA backends have."""
_PACKAGE = r"(apache-tvm|mlc-llm|mlc-ai|tvm)(-(nightly|cpu|cu\d+))*"
_QUERY = (
    "import sys; sys.path[:] = [sys.argv[1], *filter(None, sys.path)]; import modelkiln; "
    "del sys.path[0]; from modelkiln.libtvm.offers import print_report; print_report()"
)
"""The script that `query` runs. It imports only modelkiln from here, and nothing from the cwd."""
_SECONDS = 120


def _makes_our_cache() -> bool:
    """Whether the runtime can make a KV cache with the arguments that our libraries give."""
    stand_in = ffi.function("ffi.Array")
    kernel = ["tirx", stand_in]
    try:
        one = ffi.function("runtime.TVMTensorAllocWithScope")(
            (1,), ffi.dtype("float32"), ffi.CPU, None
        )
        sizes = [(1, 16, 16, 16, 0), (0, 1), 1, 1, 8, 8, (0,), False, 1, 1.0, 1.0, one, one]
        kernels = [stand_in, [], kernel, kernel, kernel, *[[]] * 5, [stand_in], *[stand_in] * 4]
        ffi.function("vm.builtin.paged_attention_kv_cache_create")(*sizes, *kernels)
    except ffi.TvmError:
        return False
    return True


def _fills_pointers() -> bool:
    """Whether the runtime fills in a library's tvm-ffi pointers, going by the names in its file."""
    maps = Path("/proc/self/maps").read_text(errors="surrogateescape")
    for name in set(re.findall(r"/.*/libtvm(?:_runtime)?\.so$", maps, re.MULTILINE)):
        with (
            Path(name).open("rb") as file,
            mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data,
        ):
            if data.find(b"__TVMFFIHandleInitOnce\0") >= 0:
                return True
    return False


def loaded_offers() -> set[str]:
    """What the runtime that this process has loaded offers."""
    names = set(ffi.function_names())
    words = {
        FFI: True,
        VM: {f"vm.builtin.{name}" for name in VM_FUNCTIONS} <= names and _makes_our_cache(),
        CUDA: "device_api.cuda" in names,
        POINTERS: _fills_pointers(),
    }
    return names | {word for word, offered in words.items() if offered}


def lacking(needs: list[str], offers: Collection[str]) -> str | None:
    """The first need that is not met, in words."""
    unmet = (need for need in needs if need not in offers and need != RELEASE_0_3)
    return next((MEANINGS.get(need, need) for need in unmet), None)


def _offers(engine: bool) -> set[str]:
    if not util.find_spec("tvm_ffi"):
        return {OLD_ABI, CUDA}
    if engine or not loading.find(loading.RUNTIME):
        sys.modules["torch"] = None  # type: ignore[assignment]  # TVM would import it, slowly
        import_module("tvm")
        return loaded_offers()
    loading.load_runtime()
    return loaded_offers() | ({CUDA} if loading.find(loading.CUDA_BACKEND) else set())


def print_report() -> None:
    """Print this interpreter's runtime as JSON, after loading it as it will be when it serves."""
    packages: dict[str, str] = {}
    for found in metadata.distributions():
        if match := re.fullmatch(_PACKAGE, str(found.name).lower().replace("_", "-")):
            packages.setdefault(match[1], found.version)
    engine = util.find_spec("mlc_llm") is not None
    present = engine or util.find_spec("tvm") is not None
    offers = sorted(_offers(engine)) if present else None
    report = {"packages": packages, "engine": engine, "offers": offers}
    print("\n" + json.dumps(report | {"sources": sources_digest() if engine else None}))


def query(python: str) -> dict[str, Any]:
    """The runtime of another interpreter, which need not have modelkiln, from `print_report`."""
    try:
        done = subprocess.run(
            [python, "-c", _QUERY, str(Path(__file__).parents[2])],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_SECONDS,
            check=False,
        )
        return dict(json.loads(done.stdout.splitlines()[-1]))
    except (OSError, subprocess.TimeoutExpired) as error:
        cause = str(error)
    except (ValueError, TypeError, IndexError):
        cause = done.stderr.strip().rpartition("\n")[2][:300] or f"it exited with {done.returncode}"
    raise InputError(
        f"Cannot ask {python} for its TVM: {cause}. Mend that, or name the runtime with --runtime."
    )
