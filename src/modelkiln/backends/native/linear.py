"""A linear layer's kernel: its arguments, and how its packed weights are addressed.

`linear_cpu` and `linear_cuda` give it a body. Both unpack weights inside the multiplication, and
add up in float32.
"""

from dataclasses import dataclass

from modelkiln.weights.formats import WORDS, Format
from modelkiln.weights.ir import Buffer, Expr, argument, flat, put, size, wide


@dataclass(frozen=True)
class Linear:
    """out = x @ weight.T, plus perhaps a bias and a float32 residual."""

    form: Format
    rows: int
    columns: int
    out_dtype: str
    bias_dtype: str | None
    residual: bool

    @property
    def run(self) -> int:
        """How many neighbouring weights a kernel reads at once."""
        return self.form.run if self.form.bits else 8

    @property
    def runs(self) -> int:
        return -(-self.columns // self.run)


class Operands:
    """Declares the arguments: x, the weights, their scales, the bias, the residual, the output."""

    def __init__(self, layer: Linear) -> None:
        self.layer = layer
        form, rows, columns = layer.form, layer.rows, layer.columns
        self.tokens = size("tokens")
        x = argument("x", (self.tokens, columns), form.dtype)
        if form.bits:
            codes, scales = form.shapes(rows, columns)
            weights = argument("codes", codes, form.code_dtype)
            self._scales = argument("scales", scales, form.dtype)
        else:
            weights = argument("weights", (rows, columns), form.dtype)
        self._bias = argument("bias", (rows,), layer.bias_dtype) if layer.bias_dtype else None
        shape = (self.tokens, rows)
        self._residual = argument("residual", shape, "float32") if layer.residual else None
        self._out = argument("out", shape, layer.out_dtype)
        self.x: Buffer = flat(x, self.tokens * columns)
        self.weights: Buffer = (
            flat(weights, rows * layer.runs * WORDS, "uint32")
            if form.bits
            else flat(weights, rows * columns)
        )

    def word_index(self, row: Expr, run: Expr, word: int = 0) -> Expr:
        layer, row, run = self.layer, wide(row), wide(run)
        if layer.form.layout == "ft":
            block = row // 4 * (layer.columns // 2) + run // 2 * 32
            return block + row % 4 * 8 + run % 2 * WORDS + word
        if layer.form.layout == "columns":
            return (run * WORDS + word) * layer.rows + row
        return (row * layer.runs + run) * WORDS + word

    def scale(self, row: Expr, run: Expr) -> Expr:
        where = {"ft": (0, row), "columns": (run, row), "rows": (row, run)}[self.layer.form.layout]
        return self._scales[where].astype("float32")

    def finish(self, token: Expr, row: Expr, total: Expr) -> None:
        if self._bias is not None:
            total = total + self._bias[row].astype("float32")
        if self._residual is not None:
            total = total + self._residual[token, row]
        put(self._out, (token, row), total.astype(self.layer.out_dtype))
