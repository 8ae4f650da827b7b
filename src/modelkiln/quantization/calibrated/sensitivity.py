"""Estimates the KL divergence that rounding each matrix to 4 bits would cost, in one backward pass.

To second order, an error in a matrix's outputs costs half its square under the Fisher information.
Two tokens are drawn from the source at each position, and the gradient of the difference between
their logits has twice that as its covariance. The error is the one that GPTQ would leave.
"""

from collections import defaultdict
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from modelkiln.families import Param
from modelkiln.quantization.calibrated.forward import Forward
from modelkiln.quantization.calibrated.gptq import Gptq, optimism, table_gptq
from modelkiln.quantization.calibrated.hessian import Hessian
from modelkiln.quantization.calibrated.mixers import Batch, Tensors
from modelkiln.quantization.calibrated.progress import Progress
from modelkiln.quantization.calibrated.rotation import Rotation
from modelkiln.quantization.calibrated.smoothing import smoothing_scales
from modelkiln.reference.layerwise import TABLE_ROWS, times
from modelkiln.weights.formats import TILED

_FORM = TILED[4]
_DRAWS = 2
Measure = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], None]
"""A callback for a matrix's weights, its inputs and the gradients of its outputs."""


class _Product(torch.autograd.Function):
    """x @ weights.T, whose gradient is shown to a callback on its way back."""

    @staticmethod
    def forward(
        context: Any, x: torch.Tensor, weights: torch.Tensor, measure: Measure | None
    ) -> torch.Tensor:
        context.save_for_backward(x, weights)
        context.measure = measure
        return times(x, weights).clone()  # autograd lets no view be changed in place

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        x, weights = context.saved_tensors
        if context.measure:
            context.measure(weights, x.flatten(0, -2), gradient.flatten(0, -2))
        return times(gradient, weights.T), None, None


def _squared_error(weights: torch.Tensor, x: torch.Tensor, gradients: torch.Tensor) -> float:
    """The sum over tokens of (gradient . rounding error of the outputs) ** 2, as it is expected."""
    squares = gradients.square()
    if not (total := squares.sum()) > 0:
        return 0
    weighted = (x * (squares.sum(1, keepdim=True) / total).sqrt())[None]
    hessian = Hessian(weights.shape[1], 1, weights.device)
    hessian.add(weighted, weighted[..., :1])
    damped = hessian.damped()
    factors = smoothing_scales(weights, damped.diagonal(), hessian.peaks, _FORM, torch.clone)
    costs = Gptq(damped.mul_(factors).mul_(factors[:, None])).unseen_cost(weighted[0] * factors)
    padding, groups = (0, -len(costs) % _FORM.group), (-1, _FORM.group)
    sizes = torch.nn.functional.pad((weights / factors).abs_(), padding).unflatten(1, groups)
    variances = (sizes.amax(2) / (_FORM.zero + 1)).square_() / 12
    by_group = torch.nn.functional.pad(costs, padding).unflatten(0, groups).sum(1)
    return float(squares.sum(0) @ (variances @ by_group))


class _Probe(Forward):
    """A forward pass in a rotation's basis, whose backward pass measures its matrices."""

    def __init__(self, forward: Forward, rotation: Rotation, progress: Progress) -> None:
        super().__init__(forward.transformer, forward.reader, forward.device)
        self.rotation, self.progress, self.number = rotation, progress, 0
        self.squares: dict[str, float] = defaultdict(float)

    def product(self, role: str, x: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        measure = None if role == "router" else partial(self._add, f"{self.number}.{role}")
        product: torch.Tensor = _Product.apply(x, weights, measure)  # type: ignore[no-untyped-call]
        return product

    def _add(self, place: str, *tensors: torch.Tensor) -> None:
        self.squares[place] += _squared_error(*tensors)

    def layer(self, number: int, batch: Batch, x: torch.Tensor) -> torch.Tensor:
        """Runs a layer. On the way back it is read and run again, so one is in memory at a time."""
        self.number = number
        self.progress.advance("sensitivity", 0.5 / len(self.transformer.layers))
        # On a GPU, the gradients of fused attention are not repeatable.
        with nullcontext() if x.is_cpu else sdpa_kernel(SDPBackend.MATH):
            return self.steps(number, self.rotation.layer(number, self.read(number)), x, batch)[-1]

    def table(self, param: Param, rows: torch.Tensor) -> torch.Tensor:
        return self.rotation.table(rows, is_head=param == self.head)

    def look_up_all(self, param: Param, ids: torch.Tensor) -> torch.Tensor:
        wanted, places = ids.unique(return_inverse=True)
        return self.table(param, self.look_up(param.role, wanted))[places]

    def draw(self, last: torch.Tensor) -> torch.Tensor:
        """Draws tokens at each position, from a slice of the vocabulary at a time."""
        random, shape = torch.Generator().manual_seed(0), (len(last), _DRAWS)
        drawn = torch.zeros(shape, dtype=torch.long, device=self.device)
        log_total = torch.full((len(last), 1), -torch.inf, device=self.device)
        for start in range(0, self.head.shape[0], TABLE_ROWS):
            rows = self.table(self.head, self.rows(self.head, start, start + TABLE_ROWS))
            logits = self.final_logits(times(last, rows))
            top = logits.amax(1, keepdim=True)
            sums = logits.sub_(top).clamp_(min=-50).exp_().cumsum(1)
            own = top + sums[:, -1:].log()
            log_total = torch.logaddexp(log_total, own)
            where, whether = torch.rand(2, *shape, generator=random).to(self.device)
            inside = torch.searchsorted(sums, where * sums[:, -1:]).clamp(max=len(rows) - 1)
            drawn = torch.where(whether < (own - log_total).exp(), start + inside, drawn)
        return drawn

    def add_table(
        self, place: str, gptq: Gptq, rows: torch.Tensor, factors: torch.Tensor | float = 1
    ) -> None:
        """Measures a table by rounding the rows that were used. `factors` weigh the positions."""
        flat = rows.detach().reshape(-1, rows.shape[-1])
        errors = (gptq.round(flat, _FORM).values() - flat).view_as(rows)
        assert rows.grad is not None
        by_position = (errors * rows.grad).flatten(0, 1).flatten(1).sum(1).square()
        self.squares[place] += float((by_position * factors).sum())


def sensitivities(
    forward: Forward, rotation: Rotation, ids: torch.Tensor, progress: Progress
) -> dict[str, float]:
    """Each matrix's KL at 4 bits, by its place. What calibration stacks has the place of `qkv`."""
    probe, batch = _Probe(forward, rotation, progress), forward.batch(ids)
    positions = torch.arange(ids.shape[1], device=ids.device).expand_as(ids)
    looked_up: Tensors = {
        role: probe.look_up_all(param, ids if role == "embed" else positions).requires_grad_()
        for role, param in forward.tables.items()
        if role != "head"
    }
    with torch.enable_grad():
        x = looked_up["embed"] * forward.transformer.embedding_scale + looked_up.get("positions", 0)
        for number in range(len(forward.transformer.layers)):
            x = checkpoint(probe.layer, number, batch, x, use_reentrant=False)
        last = forward.norm(rotation.final, "final_norm", x)
        inputs = last.detach().flatten(0, 1)
        drawn = probe.look_up_all(forward.head, probe.draw(inputs).unflatten(0, ids.shape))
        logits = forward.final_logits((drawn.requires_grad_() * last[:, :, None]).sum(3))
        (logits[..., 0] - logits[..., 1]).sum().backward()
    of_head, plain = table_gptq(inputs), Gptq(torch.eye(x.shape[2], device=x.device))
    seen = of_head.whitened(inputs / len(inputs) ** 0.5)
    probe.add_table(forward.head.place, of_head, drawn, optimism(seen))
    for role, rows in looked_up.items():
        probe.add_table(role, of_head if role == forward.head.role else plain, rows)
    kls = {place: total / (2 * _DRAWS * ids.numel()) for place, total in probe.squares.items()}
    return defaultdict(float, kls)
