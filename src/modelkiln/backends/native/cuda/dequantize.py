"""A GPU thread's packed weights: loading a run of them, and unpacking eight at a time.

4-bit weights with float16 scales are unpacked in pairs, and the others one by one in float32.
"""

from modelkiln.backends.native.ops.linear import Operands
from modelkiln.tir import Buffer, Expr, T, lanes, local, put, splat, tirx
from modelkiln.weights.formats import WORDS

_PAIR = "float16x2"
_SHRINK = 32
"""Codes are divided by it, so that the sum of four products cannot outgrow float16."""


def copy_eight(target: Buffer, at: Expr, source: Buffer, start: Expr) -> None:
    """Copies eight values in pieces of 16 bytes, which is a GPU's widest load."""
    width = 8 if str(source.dtype) == "float16" else 4
    for part in range(0, 8, width):
        put(target, lanes(at + part, width), source[lanes(start + part, width)])


def _on_pairs(function: str, *pairs: Expr) -> Expr:
    """One of CUDA's instructions for two halves. TVM would call it for each of them alone."""
    names = "abc"[: len(pairs)]
    declared = ", ".join(f"half2 {name}" for name in names)
    body = f"return __{function}({', '.join(names)});"
    source = f"\n__device__ inline half2 kiln_{function}({declared}) {{ {body} }}\n"
    return tirx.call_intrin(_PAIR, "tirx.cuda.func_call", f"kiln_{function}", *pairs, source)


def _pair(number: Expr) -> Expr:
    return lanes(2 * number, 2)


class Dequantizer:
    """Registers for `count` runs, and for the eight weights that were last unpacked."""

    def __init__(self, on: Operands, count: int) -> None:
        self.on, self.form = on, on.layer.form
        form = self.form
        self.paired = form.bits == 4 and form.dtype == "float16"
        self._stored = local(count * WORDS, "uint32") if form.bits else local(count * 8, form.dtype)
        self._scales: Buffer = local(count, form.dtype) if form.bits else None
        self._eight = local(8, "float16" if self.paired else "float32")

    def load(self, which: Expr, row: Expr, run: Expr) -> None:
        on, form = self.on, self.form
        if not form.bits:
            start = on.row(row) * on.layer.columns + run * 8
            copy_eight(self._stored, which * 8, on.weights, start)
            return
        if form.layout == "columns":
            for word in range(WORDS):
                put(self._stored, which * WORDS + word, on.weights[on.word_index(row, run, word)])
        else:
            words = on.weights[lanes(on.word_index(row, run), WORDS)]
            put(self._stored, lanes(which * WORDS, WORDS), words)
        put(self._scales, which, on.scales(row, run))

    def factor(self, which: Expr) -> Expr:
        """The scale by which the sum of a run's products is to be multiplied."""
        if self._scales is None:
            return T.float32(1)
        return self._scales[which].astype("float32") * (_SHRINK if self.paired else 1)

    def _column(self, i: Expr) -> Expr:
        """Which of eight weights is unpacked into place `i`."""
        return i // 2 + i % 2 * 4 if self.paired and self.form.layout != "ft" else i

    def unpack(self, which: Expr, eight: Expr, shrink: int = _SHRINK) -> None:
        form, first = self.form, which * WORDS
        with T.unroll(4 if self.paired else 8) as i:
            if self.paired:
                word, slot = (i, eight) if form.layout == "ft" else (eight, i)
                codes = self._stored[first + word] >> (slot * 4).astype("uint32")
                # The bits of 1024 + code, twice. Converting integers takes far longer.
                bits = (codes & T.uint32(0x000F000F)) | T.uint32(0x64006400)
                factors = (splat(n / shrink, 2, "float16") for n in (1, -1024 - form.zero))
                put(self._eight, _pair(i), _on_pairs("hfma2", T.reinterpret(_PAIR, bits), *factors))
            elif form.bits:
                word, slot = (eight * 8 + i) // form.per_word, (eight * 8 + i) % form.per_word
                code = self._stored[first + word] >> (slot * form.bits).astype("uint32")
                bits = (code & T.uint32(2**form.bits - 1)) | T.uint32(0x4B000000)  # 2**23 + code
                put(self._eight, i, T.reinterpret("float32", bits) - T.float32(2**23 + form.zero))
            else:
                put(self._eight, i, self._stored[which * 8 + i].astype("float32"))

    def arrange(self, inputs: Buffer, at: Expr, source: Buffer, start: Expr) -> None:
        """Loads eight inputs in the order of the unpacked weights."""
        loaded = local(8, self.form.dtype)
        copy_eight(loaded, 0, source, start)
        with T.unroll(8) as i:
            put(inputs, at + i, loaded[self._column(i)])

    def add_product(self, sums: Buffer, index: Expr, inputs: Buffer, at: Expr) -> None:
        """Adds the dot product of the unpacked weights and eight arranged inputs to a sum."""
        if not self.paired:
            with T.unroll(8) as i:
                put(sums, index, sums[index] + self._eight[i] * inputs[at + i].astype("float32"))
            return
        both = local(2, "float16")
        put(both, _pair(0), splat(0, 2, "float16"))
        with T.unroll(4) as i:
            product = (self._eight[_pair(i)], inputs[lanes(at + 2 * i, 2)])
            put(both, _pair(0), _on_pairs("hfma2", *product, both[_pair(0)]))
        put(sums, index, sums[index] + both[0].astype("float32") + both[1].astype("float32"))

    def store(self, which: Expr, target: Buffer, at: Expr) -> None:
        """Stores a whole run, dequantized to float16."""
        ordered = local(8, "float16")
        with T.unroll(self.on.layer.run // 8) as eight:
            self.unpack(which, eight, 1)
            if self.paired:
                scale = splat(self._scales[which], 2)
                with T.unroll(4) as i:
                    put(self._eight, _pair(i), _on_pairs("hmul2", self._eight[_pair(i)], scale))
            with T.unroll(8) as i:
                value = self._eight[i] if self.paired else self._eight[i] * self.factor(which)
                put(ordered, self._column(i), value.astype("float16"))
            copy_eight(target, at + eight * 8, ordered, 0)
