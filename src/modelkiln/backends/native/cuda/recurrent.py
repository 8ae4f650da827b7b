"""The recurrent layers on a GPU: the launches of `short_conv.cuh` and `gated_delta.cuh`."""

from typing import Any

from modelkiln.backends.native.cuda import source
from modelkiln.backends.native.cuda.source import C_TYPES, grid, pointer
from modelkiln.backends.native.ops.recurrent import CHUNK, KEY_EPSILON, Mixing, Operands
from modelkiln.backends.native.ops.threads import WARP
from modelkiln.families.layer import GatedDelta
from modelkiln.tir import Buffer, Expr, Kernel, T, argument
from modelkiln.weights.cache_layout import matrix_bytes, ring_rows

_WARPS = 4
_MOST_SLICES = 64
"""The most blocks that share out one sequence's tokens."""


def _launch(
    on: Operands, name: tuple[str, str], blocks: list[Expr], own: dict[str, object], *more: Buffer
) -> None:
    """Launches a header's function. `more` are the buffers that it takes after the common ones."""
    mixer, widths = on.kind.mixer, [int(tensor.shape[1]) for tensor in on.inputs]
    constants = {
        "channels": widths[0],
        "inputs": mixer.inputs,
        "ring_rows": ring_rows(mixer),
        "matrix_bytes": matrix_bytes(mixer),
        "taps": mixer.taps,
        "width": mixer.width,
        "warps": _WARPS,
        **own,
        "Value": C_TYPES[on.kind.dtype],
    }
    step = map(pointer, (*[*on.inputs, None, None][:3], on.spans, on.offset))
    with grid(blocks, _WARPS):
        source.call(*name, constants, *step, T.cast(blocks[-1], "int32"), *map(pointer, more))


def _blocks(columns: int) -> int:
    return -(-columns // (_WARPS * WARP))


def _slices(on: Operands, most: int) -> Expr:
    return T.min(on.tokens - on.sequences + 1, most)


def _remember(on: Operands) -> None:
    mixer = on.kind.mixer
    blocks = [on.sequences, _blocks(mixer.inputs), _slices(on, ring_rows(mixer))]
    _launch(on, ("recurrent", "remember"), blocks, {})


def short_conv(kind: Mixing) -> Any:
    with Kernel() as built:
        on = Operands(kind)
        blocks = [on.sequences, _blocks(kind.mixer.width), _slices(on, _MOST_SLICES)]
        own: dict[str, object] = {"has_bias": kind.bias}
        _launch(on, ("short_conv", "short_conv"), blocks, own, on.taps, on.bias, on.out)
        _remember(on)
    return built.function


def gated_delta(kind: Mixing) -> Any:
    """Its second result is the outputs before their norm, which several blocks make."""
    mixer = kind.mixer
    assert isinstance(mixer, GatedDelta)
    sizes = {name: getattr(mixer, name) for name in ("key_heads", "heads", "key_dim", "value_dim")}
    own = sizes | {"chunk": CHUNK, "key_epsilon": KEY_EPSILON, "epsilon": float(kind.epsilon)}
    with Kernel() as built:
        on = Operands(kind)
        mixed = argument("mixed", (on.tokens, mixer.width), "float32")
        buffers = on.taps, on.rates, on.shifts, on.gate, on.gains, mixed, on.out
        blocks = [on.sequences, mixer.heads, -(-mixer.value_dim // WARP)]
        _launch(on, ("gated_delta", "gated_delta"), blocks, own, *buffers)
        blocks = [on.tokens, -(-mixer.heads // _WARPS), 1]
        _launch(on, ("gated_delta", "gated_norm"), blocks, own, *buffers)
        _remember(on)
    return built.function
