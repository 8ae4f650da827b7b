"""The functions with which the engine edits logits and, on a GPU, samples."""

from collections.abc import Callable
from typing import Any

from modelkiln.backends.native.ops.threads import all_reduce, barrier, each, launch, shared, strided
from modelkiln.tir import (
    Expr,
    Kernel,
    T,
    argument,
    local,
    put,
    relax,
    size,
    te,
    tirx,
    tvm,
    when,
)

_THREADS = 1024


def _bias(vocab: int, gpu: bool) -> None:
    count = size("count")
    logits = argument("logits", (size("batch"), vocab), "float32", sliced=True)
    rows, tokens = (argument(name, (count,), "int32", sliced=True) for name in ("rows", "tokens"))
    bias = argument("bias", (count,), "float32", sliced=True)
    with each(count, gpu=gpu) as i:
        put(logits, (rows[i], tokens[i]), logits[rows[i], tokens[i]] + bias[i])


def _penalty(vocab: int, gpu: bool) -> None:
    count, sequences = size("count"), size("sequences")
    logits = argument("logits", (size("batch"), vocab), "float32", sliced=True)
    rows = argument("rows", (sequences,), "int32", sliced=True)
    slots, tokens, seen = (
        argument(name, (count,), "int32", sliced=True) for name in ("slots", "tokens", "seen")
    )
    penalties = argument("penalties", (sequences, 3), "float32", sliced=True)
    with each(count, gpu=gpu) as i:
        at = (rows[slots[i]], tokens[i])
        presence, frequency, repetition = (penalties[slots[i], column] for column in range(3))
        value = T.Bind(logits[at] - (presence + seen[i].astype("float32") * frequency))
        put(logits, at, tirx.Select(value < 0, value * repetition, value / repetition))


def _bitmask(vocab: int, gpu: bool) -> None:
    batch, sequences = size("batch"), size("sequences")
    logits = argument("logits", (batch, vocab), "float32", sliced=True)
    rows = argument("rows", (sequences,), "int32", sliced=True)
    mask = argument("mask", (batch, -(-vocab // 32)), "int32", sliced=True)
    with each(sequences * vocab, gpu=gpu) as i:
        row, token = rows[i // vocab], i % vocab
        allowed = (mask[row, token // 32] >> (token % 32).astype("int32")) & 1
        with when(tirx.EQ(allowed, 0)):
            put(logits, (row, token), tirx.min_value("float32"))


def _draw(vocab: int) -> None:
    """Multinomial sampling. Each thread adds up a stretch of the row, and one finds the token.

    Unlike TVM's kernel, it cannot fall through to the last id, which is padding in many models.
    """
    count, stretch = size("count"), -(-vocab // _THREADS)
    probs = argument("probs", (size("batch"), vocab), "float32")
    uniform, rows = argument("uniform", (count,), "float32"), argument("rows", (count,), "int32")
    tokens = argument("tokens", (count,), "int32")
    with launch("blockIdx.x", count) as sample, launch("threadIdx.x", _THREADS) as thread:
        sums = shared(_THREADS)
        left, found = local(1, "float32"), local(1, "int32")

        def prob(token: Expr) -> Expr:
            return T.if_then_else(token < vocab, probs[rows[sample], token], T.float32(0))

        def walk(steps: int, mass: Callable[[Expr], Expr]) -> Expr:
            """The last step with any mass that starts within `left`, which keeps the remainder."""
            goal, passed = T.Bind(left[0]), local(1, "float32")
            put(passed, 0, T.float32(0))
            put(found, 0, T.int32(0))
            with T.serial(steps) as step:
                here = T.Bind(mass(step))
                with when(tirx.all(here > 0, passed[0] <= goal)):
                    put(found, 0, step)
                    put(left, 0, goal - passed[0])
                put(passed, 0, passed[0] + here)
            return T.Bind(found[0])

        put(left, 0, T.float32(0))
        with T.serial(stretch) as i:
            put(left, 0, left[0] + prob(thread * stretch + i))
        put(sums, thread, left[0])
        barrier()
        with when(tirx.EQ(thread, 0)):
            put(left, 0, uniform[sample])
            first = walk(-(-vocab // stretch), lambda step: sums[step]) * stretch
            put(tokens, sample, first + walk(stretch, lambda step: prob(first + step)))


def _draw_from_nucleus(vocab: int) -> None:
    """Top-p sampling from sorted rows. No serving path calls it, so one thread walks a row."""
    batch, count = size("batch"), size("count")
    probs = argument("probs", (batch, vocab), "float32")
    ids = argument("ids", (batch, vocab), "int32")
    uniform, rows = argument("uniform", (count,), "float32"), argument("rows", (count,), "int32")
    top_p, tokens = argument("top_p", (batch,), "float32"), argument("tokens", (count,), "int32")
    with each(count, gpu=True) as i:
        row, mass, goal, rank = rows[i], local(1, "float32"), local(1, "float32"), local(1, "int32")
        put(goal, 0, top_p[row])
        for share in (uniform[i], None):
            put(rank, 0, T.int32(0))
            put(mass, 0, probs[row, 0])
            more = T.if_then_else(rank[0] + 1 < vocab, probs[row, rank[0] + 1] > 0, False)
            with T.While(tirx.all(mass[0] < goal[0], more)):
                put(rank, 0, rank[0] + 1)
                put(mass, 0, mass[0] + probs[row, rank[0]])
            if share is not None:
                put(goal, 0, mass[0] * share)
        put(tokens, i, ids[row, rank[0]])


def _cut_to_nucleus(_vocab: int) -> None:
    """Renormalizes by top-p, above the highest floor that leaves that mass, found bit by bit.

    If it knew the vocabulary's size, NVRTC would try to hold a whole row in registers.
    """
    batch, vocab = size("batch"), size("vocab")
    probs = argument("probs", (batch, vocab), "float32")
    top_p = argument("top_p", (batch,), "float32")
    argument("pivots", (batch, 3), "float32")
    out = argument("out", (batch, vocab), "float32")
    with launch("blockIdx.x", batch) as row, launch("threadIdx.x", _THREADS) as thread:
        floor, part = local(1, "int32"), local(1, "float32")

        def kept(i: Expr, bits: Expr) -> Expr:
            above = probs[row, i] >= T.reinterpret("float32", bits)
            return tirx.Select(above, probs[row, i], T.float32(0))

        def mass(bits: Expr) -> Expr:
            put(part, 0, T.float32(0))
            with strided(vocab, thread, _THREADS) as i:
                put(part, 0, part[0] + kept(i, bits))
            return all_reduce(part[0], thread)

        put(floor, 0, T.int32(0))
        with T.serial(30) as step:
            trial = T.Bind(floor[0] | (T.int32(1 << 29) >> step))
            left = mass(trial)
            with when(tirx.all(left >= top_p[row], left > 0, top_p[row] < 1)):
                put(floor, 0, trial)
        whole = mass(floor[0])
        with strided(vocab, thread, _THREADS) as i:
            put(out, (row, i), kept(i, floor[0]) / whole)


def _kernel(body: Callable[..., None], *arguments: object) -> Any:
    with Kernel() as kernel:
        body(*arguments)
    return kernel.function


def add_logit_editors(builder: Any, vocab: int, *, gpu: bool) -> None:
    for word, body in (("logit_bias", _bias), ("penalty", _penalty), ("bitmask", _bitmask)):
        name = f"apply_{word}_inplace"
        builder.add_func(_kernel(body, vocab, gpu).with_attr("global_symbol", name), name)


def _take_probs(probs: Expr, ids: Expr, rows: Expr, tokens: Expr, offsets: Expr) -> list[Expr]:
    vocab = probs.shape[1]

    def ranked(i: Expr) -> Expr:
        return ids[offsets[i] // vocab, offsets[i] % vocab]

    return [
        te.compute(rows.shape, lambda i: probs[rows[i], tokens[i]], name="token_probs"),
        te.compute(
            offsets.shape, lambda i: probs[offsets[i] // vocab, ranked(i)], name="top_probs"
        ),
        te.compute(offsets.shape, ranked, name="top_ids"),
    ]


def add_gpu_sampler(builder: Any, vocab: int) -> None:
    batch, count, wanted = size("batch"), size("count"), size("wanted")
    types = {
        "probs": ((batch, vocab), "float32"),
        "ids": ((batch, vocab), "int32"),
        "top_p": ((batch,), "float32"),
        "pivots": ((batch, 3), "float32"),
        "uniform": ((count,), "float32"),
        "rows": ((count,), "int32"),
        "tokens": ((count,), "int32"),
        "offsets": ((wanted,), "int32"),
    }

    def function(name: str, arguments: str, body: Callable[..., Expr]) -> None:
        params = [relax.Var(word, relax.TensorType(*types[word])) for word in arguments.split()]
        with builder.function(name, params):
            with builder.dataflow():
                result = builder.emit_output(body(*params))
            builder.emit_func_output(result)

    def call(body: Callable[[int], None], like: str) -> Callable[..., Expr]:
        """Adds a kernel, whose symbol in the library is the name of `body`."""
        kernel = builder.add_func(_kernel(body, vocab), body.__name__.strip("_"))
        return lambda *params: relax.call_tir(kernel, params, relax.TensorType(*types[like]))

    def argsort(probs: Expr) -> Expr:
        def descending(values: Expr) -> list[Expr]:
            return list(tvm.topi.gpu.argsort(values, -1, False, "int32", ret_type="both"))

        return builder.emit_te(descending, probs, primfunc_attrs={"tirx.is_scheduled": True})

    def take(*params: Expr) -> Expr:
        # Three kernels, because the three results have two lengths.
        def result(i: int) -> Expr:
            return builder.emit_te(
                lambda *a: _take_probs(*a)[i], *params, primfunc_name_hint="take"
            )

        return relax.Tuple([result(i) for i in range(3)])

    function("multinomial_from_uniform", "probs uniform rows", call(_draw, "tokens"))
    function("argsort_probs", "probs", argsort)
    function("sampler_take_probs", "probs ids rows tokens offsets", take)
    function(
        "sample_with_top_p", "probs ids uniform rows top_p", call(_draw_from_nucleus, "tokens")
    )
    function("renormalize_by_top_p", "probs top_p pivots", call(_cut_to_nucleus, "probs"))
