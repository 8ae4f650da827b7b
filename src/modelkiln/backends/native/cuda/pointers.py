"""Two pointers through which a CUDA library launches its kernels.

TVM leaves them for the runtime to fill, and runtimes before 0.26 do not. The functions are in
libtvm_ffi all the same, so the library points at them itself.
"""

from pathlib import Path

_FUNCTIONS = ("TVMFFIHandleInitOnce", "TVMFFIEnvModLookupFromImports")


def write_source(folder: Path) -> Path:
    path = folder / "pointers.c"
    lines = (f"int {name}(void);\nint (*__{name})(void) = {name};\n" for name in _FUNCTIONS)
    path.write_text("".join(lines), encoding="utf-8")
    return path
