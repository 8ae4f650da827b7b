"""A linear layer's kernel: its arguments, and how its packed weights are addressed.

`cpu/linear` and `cuda/linear` give it a body. Both unpack weights inside the multiplication, and
give sums in float32.
"""

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass
from functools import partial

from modelkiln.backends.native.ops import lora, norms
from modelkiln.backends.native.ops.activations import Exp2, activate, polynomial_erf
from modelkiln.families.layer import Activation
from modelkiln.tir import Buffer, Expr, T, argument, flat, put, size, tirx, wide
from modelkiln.weights.formats import TILE, WORDS, Format


@dataclass(frozen=True)
class Linear:
    """out = x @ weight.T, with perhaps a bias, then an activation, a scale or a residual."""

    form: Format
    rows: int
    columns: int
    out_dtype: str
    bias_dtype: str | None
    residual: bool
    experts: int = 0
    """The number of experts' matrices, or 0. The rows of x are then sorted by expert."""
    chosen: int = 1
    """How many experts a token has, which is how many rows of x it takes."""
    activation: Activation | None = None
    gated: bool = False
    """The second half of the rows multiply the first half, once those are activated."""
    norm: norms.Norm | None = None
    """A fused norm that makes x from the residual stream. Only for one token, on a GPU."""
    output_scale: float = 1.0
    """The factor on the result, before the float32 residual is added."""
    lora_rows: tuple[int, ...] = ()
    """The rows of each stacked module, if adapters add their low-rank terms to them."""
    of_encoder: bool = False
    """Whether its model never decodes. Its kernels then need not be quick for one token."""

    @property
    def sides(self) -> int:
        """How many rows make an output."""
        return 1 + self.gated

    @property
    def outputs(self) -> int:
        return self.rows // self.sides

    @property
    def padding(self) -> int:
        """The rows of zeros that fill the matrix's last tile."""
        return -self.rows % TILE if self.form.layout == "tiles" else 0

    def row_of(self, output: Expr, side: Expr) -> Expr:
        """The row of an output's gate (side 0) or up (side 1) weights, clamped to the last."""
        return T.min(output, self.outputs - 1) + side * self.outputs

    @property
    def run(self) -> int:
        """How many neighbouring weights a kernel reads at once."""
        return self.form.run if self.form.bits else 8

    @property
    def runs(self) -> int:
        return -(-self.columns // self.run)


class Operands:
    """Declares the arguments: x, the weights, their scales, the bias, the residual, the output.

    With a norm, its arguments stand for x.
    Before the output, experts take where the tokens of each begin, and each token's expert, and
    a layer that adapters change takes the arguments of `lora`.
    """

    def __init__(self, layer: Linear, *, gpu: bool) -> None:
        self.layer = layer
        form, rows, columns = layer.form, layer.rows, layer.columns
        self.tokens = wide(1) if layer.norm else size("tokens")
        if layer.norm:
            self.norm = norms.Operands(layer.norm, self.tokens)
        else:
            x = argument("x", (self.tokens, columns), form.dtype)
        stack = [layer.experts] if layer.experts else []
        every = (rows + layer.padding) * (layer.experts or 1)
        self.scales: Buffer = None
        self.starts: Buffer = None
        self.chosen: Buffer = None
        if form.bits:
            codes, scales = form.shapes(rows, columns)
            weights = argument("codes", (*stack, *codes), form.code_dtype)
            self.scales = argument("scales", (*stack, *scales), form.dtype)
        else:
            weights = argument("weights", (*stack, rows, columns), form.dtype)
        self.bias = argument("bias", (rows,), layer.bias_dtype) if layer.bias_dtype else None
        shape = (self.tokens, layer.outputs)
        self.residual = argument("residual", shape, "float32") if layer.residual else None
        if layer.experts:
            self.starts = argument("starts", (layer.experts + 1,), "int32")
            self.chosen = argument("chosen", (self.tokens,), "int32")
        self.lora = (
            lora.Operands(layer.lora_rows, self.tokens, gpu=gpu) if layer.lora_rows else None
        )
        self._expert: list[Expr] = []
        self._first: Expr = 0
        self.out = argument("out", shape, layer.out_dtype)
        self.x: Buffer = None if layer.norm else flat(x, self.tokens * columns)
        self.weights: Buffer = (
            flat(weights, every * layer.runs * form.words, "uint32")
            if form.bits
            else flat(weights, every * columns)
        )

    def of_expert(self, expert: Expr, first: Expr, count: Expr) -> "Operands":
        """One expert's matrix and some of its tokens, as if they were all."""
        part = copy(self)
        part._expert, part._first, part.tokens = [expert], wide(first), wide(count)
        return part

    def token(self, token: Expr) -> Expr:
        """A token's row of x, clamped to the last token."""
        return self._first + T.min(wide(token), self.tokens - 1)

    def row(self, row: Expr) -> Expr:
        """A row's index among the rows of all experts."""
        return wide(self._expert[0]) * self.layer.rows + row if self._expert else wide(row)

    def word_index(self, row: Expr, run: Expr, word: int = 0) -> Expr:
        """Where a run's word is. In `tiles`, this and `scale_index` find only a tile's start."""
        layer, row, run = self.layer, self.row(row), wide(run)
        if layer.form.layout == "ft":
            block = row // 4 * (layer.columns // 2) + run // 2 * 32
            return block + row % 4 * 8 + run % 2 * WORDS + word
        if layer.form.layout == "columns":
            return (run * WORDS + word) * layer.rows + row
        return (row * layer.runs + run) * layer.form.words + word

    def scale_index(self, row: Expr, run: Expr) -> tuple[Expr, ...]:
        where = {"ft": (0, row), "columns": (run, row)}.get(self.layer.form.layout, (row, run))
        return *self._expert, *where

    def scale(self, row: Expr, run: Expr) -> Expr:
        return self.scales[self.scale_index(row, run)].astype("float32")

    def finish(
        self, token: Expr, output: Expr, totals: Sequence[Expr], exp2: Exp2 = tirx.exp2
    ) -> None:
        """The epilogue: applies bias, activation, scale and residual to sums, and stores them."""
        layer = self.layer
        if self.bias is not None:
            totals = [
                total + self.bias[output + side * layer.outputs].astype("float32")
                for side, total in enumerate(totals)
            ]
        result = totals[0]
        if layer.activation:
            erf = partial(polynomial_erf, exp2=exp2) if layer.of_encoder else tirx.erf
            result = activate(layer.activation, T.Bind(result), exp2, erf)
        if layer.gated:
            result *= totals[1]
        if layer.output_scale != 1:
            result *= layer.output_scale
        if self.residual is not None:
            result += self.residual[token, output]
        put(self.out, (self._first + token, output), result.astype(layer.out_dtype))
