"""Attention on a GPU. The number of tokens picks a kernel of `attention.cuh` at run time."""

from typing import Any

from modelkiln.backends.native.cuda import source
from modelkiln.backends.native.cuda.source import C_TYPES, grid, pointer
from modelkiln.backends.native.ops.attention import IMAGE, Kind, Operands, PackedOperands
from modelkiln.families.layer import Attention
from modelkiln.runtime.engine.model import FEW_TOKENS
from modelkiln.tir import Buffer, Expr, Kernel, T, tirx, tvm

_WARPS = 4
_WIDEST = 256
"""The widest head whose queries fit in the registers of the tensor cores' kernels."""
_MIXED = 128
"""The most columns of the values that one block mixes."""
_MOST_SLICES = 32
_JETSONS = ("sm_87", "sm_110")


def kernel(attention: Attention, dtype: str, kind: Kind) -> Any:
    with Kernel() as built:
        on = Operands(attention, dtype, kind)
        if dtype != "float16" or attention.head_dim > _WIDEST:
            _launch("scalar", on, rows=1, parts=1)
        elif kind == "fresh":
            _prefill(on)
        elif kind == "decode":
            _decode(on)
        else:
            with T.If(on.tokens <= FEW_TOKENS):
                with T.Then():
                    _decode(on)
                with T.Else():
                    _prefill(on)
    return built.function


def packed_kernel(attention: Attention, dtype: str) -> Any:
    with Kernel() as built:
        on = PackedOperands(attention, dtype)
        if dtype != "float16" or attention.head_dim > _WIDEST:
            _launch("scalar", on, rows=1, parts=1)
        else:
            _prefill(on)
    return built.function


def _parts(on: Operands) -> int:
    return -(-on.attention.head_dim // _MIXED)


def _prefill(on: Operands) -> None:
    _launch("prefill", on, rows=16 * _WARPS, parts=_parts(on))


def _decode(on: Operands) -> None:
    """Cuts the context into as many slices as let one sequence fill the GPU.

    Their number decides the order of the sums, so it is the same for any few tokens.
    """
    attention, parts = on.attention, _parts(on)
    blocks = 64 if tvm.target.Target.current().attrs["arch"] in _JETSONS else 256
    slices = min(-(-blocks // (attention.kv_heads * parts)), _MOST_SLICES)
    results = FEW_TOKENS * attention.heads * parts * slices
    partial = T.alloc_buffer((results * (_MIXED + 1),), "float32")
    _launch("decode", on, 16, parts, tirx.Select(on.tokens <= FEW_TOKENS, slices, 1), partial)


def _launch(
    function: str, on: Operands, rows: int, parts: int, slices: Expr = 1, partial: Buffer = None
) -> None:
    """Launches a block for each tile of `rows` queries, key head, part of its width, and slice."""
    attention = on.attention
    group = attention.heads // attention.kv_heads
    # Each entry may end in a tile that it does not fill.
    tiles = on.tokens * group // rows + on.entries
    if on.kind == "decode":
        tiles = on.entries * -(-group // rows)
    constants = {
        "heads": attention.heads,
        "kv_heads": attention.kv_heads,
        "width": attention.head_dim,
        "window": attention.window or 0,
        "cap": float(attention.cap or 0),
        "paged": on.kind in ("prefill", "decode", "pooled"),
        "packed": on.kind == "packed",
        "bidirectional": attention.mask == "bidirectional",
        "image_factor": IMAGE if attention.mask == "bidirectional in images" else 0.0,
        "one_token_each": on.kind == "decode",
        "warps": _WARPS,
        "parts": parts,
        "most_sliced_tiles": FEW_TOKENS * (group // rows + 2),
        "Value": C_TYPES[on.dtype],
    }
    inputs = (on.queries, on.query_starts, on.keys, on.values)
    tables = (on.page_starts, on.table, on.last_lengths, on.offsets, on.positions)
    pointers = map(pointer, (*inputs, *tables, on.out, on.log_weights, partial))
    counts = [T.cast(count, "int32") for count in (on.entries, tiles, slices)]
    with grid([tiles, attention.kv_heads * parts, slices], _WARPS):
        source.call("attention", function, constants, *pointers, *counts, on.scale)
