"""A linear layer's kernel: its arguments, and how its packed weights are addressed.

`linear_cpu` and `linear_cuda` give it a body. Both unpack weights inside the multiplication, and
add up in float32.
"""

from copy import copy
from dataclasses import dataclass

from modelkiln.weights.formats import WORDS, Format
from modelkiln.weights.ir import Buffer, Expr, T, argument, flat, put, size, wide


@dataclass(frozen=True)
class Linear:
    """out = x @ weight.T, plus perhaps a bias and a float32 residual."""

    form: Format
    rows: int
    columns: int
    out_dtype: str
    bias_dtype: str | None
    residual: bool
    experts: int = 0
    """How many such matrices there are, if several. The rows of x are then sorted by theirs."""

    @property
    def run(self) -> int:
        """How many neighbouring weights a kernel reads at once."""
        return self.form.run if self.form.bits else 8

    @property
    def runs(self) -> int:
        return -(-self.columns // self.run)


class Operands:
    """Declares the arguments: x, the weights, their scales, the bias, the residual, the output.

    Before the output, experts take where the tokens of each begin, and each token's expert.
    """

    def __init__(self, layer: Linear) -> None:
        self.layer = layer
        form, rows, columns = layer.form, layer.rows, layer.columns
        self.tokens = size("tokens")
        x = argument("x", (self.tokens, columns), form.dtype)
        stack, every = [layer.experts] * bool(layer.experts), rows * (layer.experts or 1)
        if form.bits:
            codes, scales = form.shapes(rows, columns)
            weights = argument("codes", (*stack, *codes), form.code_dtype)
            self._scales = argument("scales", (*stack, *scales), form.dtype)
        else:
            weights = argument("weights", (*stack, rows, columns), form.dtype)
        self._bias = argument("bias", (rows,), layer.bias_dtype) if layer.bias_dtype else None
        shape = (self.tokens, rows)
        self._residual = argument("residual", shape, "float32") if layer.residual else None
        if layer.experts:
            self.starts = argument("starts", (layer.experts + 1,), "int32")
            self.chosen = argument("chosen", (self.tokens,), "int32")
        self._expert: list[Expr] = []
        self._first: Expr = 0
        self._out = argument("out", shape, layer.out_dtype)
        self.x: Buffer = flat(x, self.tokens * columns)
        self.weights: Buffer = (
            flat(weights, every * layer.runs * WORDS, "uint32")
            if form.bits
            else flat(weights, every * columns)
        )

    def of_expert(self, expert: Expr, first: Expr, count: Expr) -> "Operands":
        """One expert's matrix and some of its tokens, as if they were all."""
        part = copy(self)
        part._expert, part._first, part.tokens = [expert], wide(first), wide(count)
        return part

    def token(self, token: Expr) -> Expr:
        """Its row of x. Past the last token, it is the last one's."""
        return self._first + T.min(wide(token), self.tokens - 1)

    def row(self, row: Expr) -> Expr:
        """Its row of the weights."""
        return wide(self._expert[0]) * self.layer.rows + row if self._expert else wide(row)

    def word_index(self, row: Expr, run: Expr, word: int = 0) -> Expr:
        layer, row, run = self.layer, self.row(row), wide(run)
        if layer.form.layout == "ft":
            block = row // 4 * (layer.columns // 2) + run // 2 * 32
            return block + row % 4 * 8 + run % 2 * WORDS + word
        if layer.form.layout == "columns":
            return (run * WORDS + word) * layer.rows + row
        return (row * layer.runs + run) * WORDS + word

    def scale(self, row: Expr, run: Expr) -> Expr:
        where = {"ft": (0, row), "columns": (run, row), "rows": (row, run)}[self.layer.form.layout]
        return self._scales[(*self._expert, *where)].astype("float32")

    def finish(self, token: Expr, row: Expr, total: Expr) -> None:
        if self._bias is not None:
            total = total + self._bias[row].astype("float32")
        if self._residual is not None:
            total = total + self._residual[token, row]
        put(self._out, (self._first + token, row), total.astype(self.layer.out_dtype))
