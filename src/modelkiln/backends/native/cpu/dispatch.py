"""The inner loops of a CPU library: C functions, with a version for each instruction set.

TVM compiles a module for one kind of CPU, so these are in objects of their own, and the loader
picks a version. A function's name holds all that it is made from, so layers share it.
"""

import re
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from modelkiln.backends.native.cpu import isa
from modelkiln.tir import Expr, T, address, cpu_target, wide, write_c_functions

_BODIES: dict[str, Callable[..., None]] = {}
_SYMBOL = re.compile(rb"kiln__(\w+)\0")


class InnerLoop:
    """Decorates a function's body, which takes an `Isa` and then some constants."""

    def __init__(self, body: Callable[..., None]) -> None:
        self._name = body.__name__.strip("_")
        _BODIES[self._name] = body

    def call(
        self, constants: Sequence[str | int], firsts: Sequence[Expr], counts: Sequence[Expr]
    ) -> None:
        """Calls the function with the addresses of some buffers' elements, and some integers."""
        self.call_with(constants, list(map(address, firsts)), counts)

    def call_with(
        self, constants: Sequence[str | int], pointers: Sequence[Expr], counts: Sequence[Expr]
    ) -> None:
        """Calls the function with some pointers and some integers."""
        symbol = "__".join(["kiln", self._name, *map(str, constants)])
        T.evaluate(T.call_extern("void", symbol, *pointers, *map(wide, counts)))


def _body(symbol: str, instructions: isa.Isa) -> Callable[[], None]:
    name, *words = symbol.split("__")
    return partial(_BODIES[name], instructions, *(int(w) if w.isdigit() else w for w in words))


def _resolver(symbol: str, sets: Sequence[isa.Isa]) -> str:
    """C for an indirect function. On aarch64, the loader gives its resolver the CPU's features."""
    hidden, versions = '__attribute__((visibility("hidden"))) void', [s.name for s in sets]
    choices = "".join(f"{s.present} ? {symbol}__{s.name} : " for s in sets[:-1])
    return (
        f"{hidden} {', '.join(f'{symbol}__{version}(void)' for version in versions)};\n"
        f"static void* choose_{symbol}(unsigned long hwcap) {{\n"
        f"  return {choices}{symbol}__{versions[-1]};\n}}\n"
        f'{hidden} kiln__{symbol}(void) __attribute__((ifunc("choose_{symbol}")));\n'
    )


def write_called(callers: Sequence[Path], cpu: str, folder: Path) -> list[Path]:
    """Writes the inner loops that some object files call, and returns the files to link."""
    found = {name.decode() for path in callers for name in _SYMBOL.findall(path.read_bytes())}
    if not (symbols := sorted(found)):
        return []
    sets, files = isa.BY_CPU[cpu], [folder / "resolvers.c"]
    files[0].write_text("".join(_resolver(symbol, sets) for symbol in symbols), encoding="utf-8")
    for each in sets:
        bodies = {f"{symbol}__{each.name}": _body(symbol, each) for symbol in symbols}
        files.append(folder / f"{each.name}.o")
        write_c_functions(bodies, cpu_target(cpu, *each.features), files[-1])
    return files
