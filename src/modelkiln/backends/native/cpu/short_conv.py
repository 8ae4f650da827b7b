"""The gated short convolution on the CPU. A task takes some channels through all the tokens."""

import math
from typing import Any

from modelkiln.backends.native.cpu import recurrent
from modelkiln.backends.native.cpu.simd import FLOATS, LANES
from modelkiln.backends.native.ops.recurrent import Mixing, Operands
from modelkiln.tir import Kernel, T, lanes, on_stack, put, splat, when

_CHANNELS = 256


def kernel(kind: Mixing) -> Any:
    width, count = kind.mixer.width, kind.mixer.taps
    channels = math.gcd(width, _CHANNELS)
    with Kernel() as built:
        on = Operands(kind)
        with T.parallel(width // channels) as task:
            first = task * channels
            # The products B * x of the last tokens lie in `history`, by position.
            taps, history, row = (on_stack(n * channels) for n in (count, count, 3))
            recurrent.transposed_taps(on, taps, channels, 0, first, channels)
            with (
                recurrent.each_span(on) as span,
                T.serial(span.start - count + 1, span.stop) as position,
            ):
                for part in range(3):
                    at = (position, 0, part * width + first)
                    recurrent.read(on, span, at, row[part * channels], channels)
                with T.serial(channels // LANES) as n:
                    b, c, x = (row[lanes(part * channels + n * LANES, LANES)] for part in range(3))
                    put(history, lanes(position % count * channels + n * LANES, LANES), b * x)
                    with when(position >= span.start):
                        columns, total = lanes(first + n * LANES, LANES), splat(0, LANES, "float32")
                        if on.bias is not None:
                            total = on.bias[columns].astype(FLOATS)
                        for tap in range(count):
                            past = (position + 1 + tap) % count * channels + n * LANES
                            weights = taps[lanes(tap * channels + n * LANES, LANES)]
                            total = history[lanes(past, LANES)] * weights + total
                        token = span.row + position - span.start
                        put(on.out, (token, columns), (total * c).astype(f"{kind.dtype}x{LANES}"))
        recurrent.remember(on)
    return built.function
