"""A linear layer on a GPU. The number of tokens picks one of three kernels at run time.

dlight's schedules cannot follow the `ft` layout, and importing its tensor core rule alone takes
longer than compiling all of this.
"""

from typing import Any

from modelkiln.backends.native.linear import Linear, Operands
from modelkiln.backends.native.threads import WARP, barrier, held, launch, strided, total
from modelkiln.weights.formats import WORDS
from modelkiln.weights.ir import Buffer, Expr, Kernel, T, lanes, local, put, splat, tirx, when, wide

_FEW_TOKENS = 8
_TILE = 64
"""A block of the tensor core kernel makes this many tokens by this many rows."""
_FRAGMENT = (16, 16, 16)


def kernel(layer: Linear) -> Any:
    with Kernel() as built:
        on = Operands(layer)
        has_tensor_cores = layer.form.dtype == "float16"
        few = (2 * layer.experts or _FEW_TOKENS) if has_tensor_cores else 2**31
        # Tokens that go to different experts have no weights to share.
        alone = few if layer.experts else 1
        with when(on.tokens <= few if layer.experts else tirx.EQ(on.tokens, wide(1))):
            _dot_products(on, 1)
        if alone < few:
            with when(tirx.all(on.tokens > alone, on.tokens <= few)):
                _dot_products(on, 4)
        if has_tensor_cores:
            with when(on.tokens > few):
                _tensor_cores(on)
    return built.function


def _load_eight(target: Buffer, at: Expr, source: Buffer, start: Expr) -> None:
    width = 8 if str(source.dtype) == "float16" else 4
    for part in range(0, 8, width):
        put(target, lanes(at + part, width), source[lanes(start + part, width)])


def _unscaled(on: Operands, row: Expr, run: Expr) -> list[Expr]:
    """A run of weights in float32, before their scale."""
    form = on.layer.form
    if not form.bits:
        values = local(8, form.dtype)
        _load_eight(values, 0, on.weights, on.row(row) * on.layer.columns + run * 8)
        return [values[i].astype("float32") for i in range(8)]
    words = local(WORDS, "uint32")
    if form.layout == "columns":
        for word in range(WORDS):
            put(words, word, on.weights[on.word_index(row, run, word)])
    else:
        put(words, lanes(0, WORDS), on.weights[lanes(on.word_index(row, run), WORDS)])
    weights = {}
    for word in range(WORDS):
        for slot in range(form.per_word):
            code = (words[word] >> T.uint32(slot * form.bits)) & T.uint32(2**form.bits - 1)
            # These are the bits of 2**23 + code. Converting an integer takes four times as long.
            shifted = T.reinterpret("float32", code | T.uint32(0x4B000000))
            weights[form.position(word, slot)] = shifted - T.float32(2**23 + form.zero)
    return [weights[i] for i in range(form.run)]


def _dot_products(on: Operands, tokens: int) -> None:
    """Several threads share each row, arranged so that a warp reads neighbouring words."""
    layer = on.layer
    by_lane = layer.form.layout == "columns"
    rows, shares = (WARP, 8) if by_lane else (4, WARP)
    groups = (on.tokens + tokens - 1) // tokens if tokens > 1 or layer.experts else 1
    across, down = "yx" if layer.experts else "xy"  # only x may have more than 65,535 blocks
    with (
        launch(f"blockIdx.{across}", -(-layer.rows // rows)) as block,
        launch(f"blockIdx.{down}", groups) as group,
        launch("threadIdx.y", shares if by_lane else rows) as y,
        launch("threadIdx.x", WARP) as x,
    ):
        first = group * tokens
        if layer.experts:
            on, first = on.of_expert(held(on.chosen[group]), group, 1), T.int32(0)
        row, share = (block * rows + x, y) if by_lane else (block * rows + y, x)
        safe_row = T.min(row, layer.rows - 1)
        sums, part = local(tokens, "float32"), local(1, "float32")
        inputs, weights = local(8, layer.form.dtype), local(layer.run, "float32")
        for t in range(tokens):
            put(sums, t, T.float32(0))
        with strided(layer.runs, share, shares) as run:
            for i, weight in enumerate(_unscaled(on, safe_row, run)):
                put(weights, i, weight)
            scale = T.Bind(on.scale(safe_row, run)) if layer.form.bits else T.float32(1)
            with T.unroll(tokens) as t:
                start = on.token(first + t) * layer.columns
                put(part, 0, T.float32(0))
                with T.unroll(layer.run // 8) as eight:
                    column = run * layer.run + eight * 8
                    with when(column < layer.columns):
                        _load_eight(inputs, 0, on.x, start + column)
                        with T.unroll(8) as i:
                            put(
                                part,
                                0,
                                part[0] + weights[eight * 8 + i] * inputs[i].astype("float32"),
                            )
                put(sums, t, sums[t] + part[0] * scale)
        for t in range(tokens):
            whole, token = total(sums[t], share), first + t
            with when(tirx.all(tirx.EQ(share, 0), row < layer.rows, token < on.tokens)):
                on.finish(token, row, whole)


def _tensor_cores(on: Operands) -> None:
    """A block takes one tile of tokens, or in turn all those of one expert."""
    layer = on.layer
    with (
        launch("blockIdx.x", layer.experts or (on.tokens + _TILE - 1) // _TILE) as block,
        launch("blockIdx.y", -(-layer.rows // _TILE)) as row_tile,
        launch("threadIdx.y", 4) as warp,
        launch("threadIdx.x", WARP) as lane,
    ):
        if not layer.experts:
            _tile(on, block * _TILE, row_tile * _TILE, warp, lane)
            return
        first = held(on.starts[block])
        count = held(on.starts[block + 1] - first)
        with T.serial((count + _TILE - 1) // _TILE) as tile:
            _tile(on.of_expert(block, first, count), tile * _TILE, row_tile * _TILE, warp, lane)


def _tile(on: Operands, token: Expr, row: Expr, warp: Expr, lane: Expr) -> None:
    """Four warps unpack a tile of weights into shared memory, and each multiplies a quarter."""
    layer, thread = on.layer, warp * WARP + lane
    depth = 2 * layer.run if layer.form.bits else _TILE
    pitch = depth + 8  # keeps a fragment's rows in different memory banks
    inputs, weights = (T.alloc_buffer((_TILE * pitch,), "float16", scope="shared") for _ in "ab")
    results = T.alloc_buffer((_TILE * _TILE,), "float32", scope="shared")
    left = T.alloc_buffer((2 * 256,), "float16", scope="wmma.matrix_a")
    right = T.alloc_buffer((2 * 256,), "float16", scope="wmma.matrix_b")
    sums = T.alloc_buffer((4 * 256,), "float32", scope="wmma.accumulator")
    top, side = warp // 2 * 32, warp % 2 * 32
    for i in range(4):
        T.evaluate(T.tvm_fill_fragment(sums.data, *_FRAGMENT, i, T.float32(0)))
    with T.serial(-(-layer.columns // depth)) as step:
        barrier()
        _stage_inputs(on, inputs, thread, token, step * depth, depth)
        _stage_weights(on, weights, thread, row, step * (depth // layer.run), depth)
        barrier()
        with T.unroll(depth // 16) as k:
            for i in range(2):
                for fragment, tile, first, order in (
                    (left, inputs, top, "row_major"),
                    (right, weights, side, "col_major"),
                ):
                    at = tile.access_ptr(
                        "r", offset=(first + i * 16) * pitch + k * 16, extent=16 * pitch
                    )
                    T.evaluate(
                        T.tvm_load_matrix_sync(fragment.data, *_FRAGMENT, i, at, pitch, order)
                    )
            for i in range(4):
                operands = (left.data, i // 2, right.data, i % 2, sums.data, i)
                T.evaluate(T.tvm_mma_sync(sums.data, i, *operands))
    for i in range(4):
        corner = (top + i // 2 * 16) * _TILE + side + i % 2 * 16
        at = results.access_ptr("w", offset=corner, extent=16 * _TILE)
        T.evaluate(T.tvm_store_matrix_sync(sums.data, *_FRAGMENT, i, at, _TILE, "row_major"))
    barrier()
    with strided(_TILE * _TILE, thread, 4 * WARP) as i:
        t, r = token + i // _TILE, row + i % _TILE
        with when(tirx.all(t < on.tokens, r < layer.rows)):
            on.finish(t, r, results[i])


def _stage_inputs(
    on: Operands, tile: Buffer, thread: Expr, token: Expr, first: Expr, depth: int
) -> None:
    """Past the last column the tile is zero, which cancels whatever the weights' tile has there."""
    eights, columns = depth // 8, on.layer.columns
    with strided(_TILE * eights, thread, 4 * WARP) as i:
        at, column = i // eights * (depth + 8) + i % eights * 8, first + i % eights * 8
        with when(column < columns):
            start = on.token(token + i // eights) * columns + column
            _load_eight(tile, at, on.x, start)
        with when(column >= columns):
            put(tile, lanes(at, 8), splat(0, 8, "float16"))


def _stage_weights(
    on: Operands, tile: Buffer, thread: Expr, row: Expr, first: Expr, depth: int
) -> None:
    layer = on.layer
    runs, staged = depth // layer.run, local(8, "float16")
    with strided(_TILE * runs, thread, 4 * WARP) as i:
        safe_row = T.min(row + i // runs, layer.rows - 1)
        run = T.min(first + i % runs, layer.runs - 1)
        weights = _unscaled(on, safe_row, run)
        scale = T.Bind(on.scale(safe_row, run)) if layer.form.bits else T.float32(1)
        for eight in range(0, layer.run, 8):
            for j in range(8):
                put(staged, j, (weights[eight + j] * scale).astype("float16"))
            _load_eight(tile, i // runs * (depth + 8) + i % runs * layer.run + eight, staged, 0)
