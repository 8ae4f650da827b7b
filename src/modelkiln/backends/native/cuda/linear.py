"""A linear layer on a GPU. The number of tokens picks a kernel of `linear.cuh` at run time."""

from typing import Any

from modelkiln.backends.native.cuda import lora, source
from modelkiln.backends.native.cuda.source import C_TYPES, grid, pointer
from modelkiln.backends.native.ops import norms
from modelkiln.backends.native.ops.linear import Linear, Operands
from modelkiln.runtime.engine.model import FEW_TOKENS
from modelkiln.tir import Buffer, Kernel, T
from modelkiln.weights.formats import QUANTIZATIONS, TILED

_FORMATS = {
    QUANTIZATIONS["q4f16_1"]: "Int4",
    QUANTIZATIONS["q4f16_0"]: "Int4Transposed",
    QUANTIZATIONS["q4f16_ft"]: "Int4Interleaved",
    QUANTIZATIONS["q3f16_1"]: "Int3",
    QUANTIZATIONS["q0f16"]: "Float16",
    QUANTIZATIONS["q4f32_1"]: "Int4Float32",
    QUANTIZATIONS["q0f32"]: "Float32",
    **{form: f"Tiled<{bits}>::Of" for bits, form in TILED.items()},
}
"""Each format's reader in `dequantize.cuh`."""
_GEMV_TOKENS = 8
_GEMM = {"warps": 4, "sixteens": 2, "tile_tokens": 64}
_MANY_ROWS = 8192
"""From this many rows, blocks of 32 are still enough to fill a GPU."""


def kernel(layer: Linear) -> Any:
    with Kernel() as built:
        on = Operands(layer, gpu=True)
        if layer.norm or layer.form.dtype != "float16":
            _gemv(on)
        else:
            with T.If(on.tokens <= FEW_TOKENS * layer.chosen):
                with T.Then():
                    _gemv(on)
                with T.Else():
                    _gemm(on)
    return built.function


def _call(function: str, on: Operands, x: Buffer, **tiling: int) -> None:
    layer = on.layer
    constants = {
        "rows": layer.rows,
        "columns": layer.columns,
        "experts": layer.experts,
        "gated": layer.gated,
        "activation": f"Activation::{layer.activation or 'none'}",
        "output_scale": float(layer.output_scale),
        "has_bias": bool(layer.bias_dtype),
        "has_residual": layer.residual,
        **tiling,
        "Format": f"{_FORMATS[layer.form]}<Self>",
        "Bias": C_TYPES[layer.bias_dtype or "float32"],
        "Out": C_TYPES[layer.out_dtype],
    }
    buffers = (x, on.weights, on.scales, on.bias, on.residual, on.starts, on.chosen, on.out)
    arguments = [*map(pointer, buffers), on.tokens.astype("int32")]
    if on.lora:
        constants |= lora.constants(layer.lora_rows)
        arguments += lora.pointers(on.lora)
    source.call("linear", function, constants, *arguments)


def _gemv(on: Operands) -> None:
    layer, warps = on.layer, norms.WARPS
    # Each block norms the token for itself, so a fused norm is cheaper in fewer blocks.
    sixteens = 2 if layer.norm or layer.rows >= _MANY_ROWS else 1
    function, outputs = "gemv", 16 * sixteens // layer.sides
    if layer.form.dtype != "float16":
        function, outputs = "gemv_float32", warps
    groups = on.tokens if layer.experts else (on.tokens + _GEMV_TOKENS - 1) // _GEMV_TOKENS
    with grid([groups, -(-layer.outputs // outputs)], warps, resident=2) as threads:
        x = on.norm.in_shared_memory(*threads) if layer.norm else on.x
        _call(function, on, x, warps=warps, sixteens=sixteens)


def _gemm(on: Operands) -> None:
    layer, tokens = on.layer, _GEMM["tile_tokens"]
    outputs = _GEMM["warps"] * 16 * _GEMM["sixteens"] // layer.sides
    tiles = layer.experts or (on.tokens + tokens - 1) // tokens
    with grid([tiles, -(-layer.outputs // outputs)], _GEMM["warps"]):
        _call("gemm", on, on.x, **_GEMM)
