"""Creates TVM's paged KV cache, with our own kernels where TVM's are slow or cannot serve.

TIRPagedKVCache would also compile kernels for sliding windows, token trees and latent attention,
which these libraries never call, and its rotary kernel cannot do every model's scaling.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from modelkiln.backends.native.cpu import attention as cpu_attention
from modelkiln.backends.native.cuda import attention as cuda_attention
from modelkiln.backends.native.ops.attention import Kind
from modelkiln.backends.native.ops.qk_norm_rope import rope_factors
from modelkiln.backends.native.ops.threads import WARP, barrier, each, launch, strided
from modelkiln.families.layer import Attention
from modelkiln.runtime.engine.cache_sizes import PAGE
from modelkiln.tir import Expr, Kernel, T, argument, lanes, on_stack, put, relax, size, tirx, when
from modelkiln.weights.cache_layout import by_layer, in_mlc
from modelkiln.weights.design import Design
from modelkiln.weights.formats import main_format

_SIZES = ("sequences", "capacity", "chunk", "page", "sliding")


def cached_attention(design: Design) -> Attention:
    """The attention that the kernels of TVM's cache are built for, in either engine."""
    attentions = design.transformer.attentions
    held = [attentions[number] for number in (in_mlc(design) or by_layer(design)).paged]
    first, *_ = held or attentions.values()
    rope = first.rope if design.transformer.has_fused_rope else None
    if design.tower and design.tower.bidirectional:
        first = replace(first, mask="bidirectional in images")
    return replace(first, rope=rope, window=next(filter(None, map(design.window, held)), None))


def _split_and_rotate(attention: Attention, dtype: str, pairs: int, gain: float, gpu: bool) -> Any:
    """The kernel that splits fused queries, keys and values, and applies RoPE."""
    heads, kv_heads, width = attention.heads, attention.kv_heads, attention.head_dim
    tokens, fused = size("tokens"), heads + 2 * kv_heads
    with Kernel() as kernel:
        qkv = argument("qkv", (tokens, fused, width), dtype)
        positions = argument("positions", (tokens,), "int32", sliced=True)
        counts = {"q": heads, "k": kv_heads, "v": kv_heads}
        outputs = {name: argument(name, (tokens, n, width), dtype) for name, n in counts.items()}
        angles = argument("angles", (max(pairs, 1),), "float32")
        firsts = {"q": 0, "k": heads, "v": heads + kv_heads}

        def write(name: str, token: Expr, head: Expr, i: Expr, *turned: Expr) -> None:
            value = qkv[token, firsts[name] + head, i]
            if turned and name != "v":
                cos, sin, partner = turned
                other = qkv[token, firsts[name] + head, partner].astype("float32")
                value = (value.astype("float32") * cos + other * sin).astype(dtype)
            put(outputs[name], (token, head, i), value)

        if gpu:
            with each(tokens * heads * width, gpu=True) as index:
                token, head, i = index // (heads * width), index // width % heads, index % width
                turned = rope_factors(angles, positions[token], i, pairs, gain)
                for name, count in counts.items():
                    with when(head < count):
                        write(name, token, head, i, *turned)
        else:
            with T.serial(tokens) as token:
                cos, sin = on_stack(width), on_stack(width)
                with T.serial(pairs) as i:
                    own, other, _ = rope_factors(angles, positions[token], i, pairs, gain)
                    put(cos, i, own)
                    put(sin, i, other)
                for name, count in counts.items():
                    with T.serial(count) as head:
                        with T.serial(pairs) as i:
                            write(name, token, head, i, cos[i], sin[i], i + pairs)
                            write(name, token, head, i + pairs, cos[i], -sin[i], i)
                        with T.serial(2 * pairs, width) as i:
                            write(name, token, head, i)
    return kernel.function


def _merge_states(attention: Attention, dtype: str, gpu: bool) -> Any:
    """Merges attention over cached tokens into attention over new ones, by their log2 weights.

    In TVM's kernel every thread of a head reads and then writes its weight, with no barrier
    between. That is a race once a head spans two warps.
    """
    shape, width = (size("tokens"), attention.heads), attention.head_dim
    with Kernel() as kernel:
        values, weights, other_values, other_weights = (
            argument(name, (*shape, width), dtype)
            if name.endswith("values")
            else argument(name, shape, "float32")
            for name in ("values", "weights", "other_values", "other_weights")
        )

        def merge(at: tuple[Expr, Expr], lane: Expr, threads: int, count: int) -> None:
            top = T.Bind(T.max(weights[at], other_weights[at]))
            own, other = (T.Bind(tirx.exp2(w[at] - top)) for w in (weights, other_weights))
            share = T.Bind(own / (own + other))
            with strided(width // count, lane, threads) as i:
                columns = (*at, lanes(i * count, count))
                a, b = (v[columns].astype(f"float32x{count}") for v in (values, other_values))
                put(values, columns, (a * share + b * (1 - share)).astype(f"{dtype}x{count}"))
            if gpu:
                barrier()
            with when(tirx.EQ(lane, 0)):
                put(weights, at, tirx.log2(own + other) + top)

        if gpu:
            with (
                launch("blockIdx.x", shape[0]) as token,
                launch("blockIdx.y", shape[1]) as head,
                launch("threadIdx.x", WARP) as lane,
            ):
                merge((token, head), lane, WARP, 2)
        else:
            with T.serial(shape[0]) as token, T.serial(shape[1]) as head:
                merge((token, head), T.int32(0), 1, 8)
    return kernel.function


def add_cache_creators(
    builder: Any, design: Design, counts: Mapping[str, int], target: Any
) -> None:
    """Adds functions that each make a cache of so many layers. One of none still counts tokens."""
    from tvm.relax.frontend.nn.llm import kv_cache as stock

    gpu = target.kind.name == "cuda"
    attention, dtype = cached_attention(design), main_format(design.quantization).dtype
    heads, kv_heads, width = attention.heads, attention.kv_heads, attention.head_dim
    angles, gain = attention.rope.table(design.limits.context) if attention.rope else ([], 1.0)

    def stock_kernel(name: str, *arguments: object) -> Any:
        make = getattr(stock, name if gpu else f"{name}_cpu")
        made = make(*arguments, target) if gpu else make(*arguments)
        return builder.add_func(made, name.strip("_"))

    def attending(kind: Kind) -> Any:
        kernel = (cuda_attention if gpu else cpu_attention).kernel(attention, dtype, kind)
        return relax.Tuple([relax.StringImm("tirx"), builder.add_func(kernel, f"attention_{kind}")])

    rotate = _split_and_rotate(attention, dtype, len(angles), gain, gpu)
    unused, most = relax.Tuple([]), max(*counts.values(), 1)
    kernels = [
        builder.add_func(stock._kv_cache_transpose_append(kv_heads, width, dtype), "append"),
        unused,
        attending("fresh"),
        attending("prefill"),
        attending("decode"),
        *[unused] * 5,
        relax.Tuple([builder.add_func(_merge_states(attention, dtype, gpu), "merge")]),
        builder.add_func(rotate, "split_and_rotate"),
        stock_kernel("_copy_single_page", kv_heads, PAGE, width, dtype),
        builder.add_func(stock._kv_cache_debug_get_kv(most, kv_heads, width, dtype), "get_kv"),
        stock_kernel("_compact_kv_copy", kv_heads, width, dtype),
    ]
    for name, layers in counts.items():
        sizes = [size(each) for each in _SIZES]
        with builder.function(name, [relax.Var(f"{s.name}_", relax.ShapeType([s])) for s in sizes]):
            cache = relax.call_pure_packed(
                "vm.builtin.paged_attention_kv_cache_create",
                relax.ShapeExpr(sizes),
                relax.ShapeExpr([0, layers]),
                *map(relax.prim_value, (heads, kv_heads, width, width)),
                relax.ShapeExpr([int(stock.AttnKind.MHA)] * most),
                relax.prim_value(False),  # no transfer between machines
                relax.prim_value(int(stock.RopeMode.NORMAL)),
                relax.prim_value(1.0),  # the rope's scale and base, which the angles replace
                relax.prim_value(1.0),
                relax.const(np.array(angles or [0], "float32")),
                relax.const(np.zeros((), dtype)),
                *kernels,
                ty_args=relax.AnyType(),
            )
            builder.emit_func_output(cache)
