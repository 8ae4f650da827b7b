"""Error-compensated rounding of one matrix, after GPTQ (Frantar et al., 2022).

Columns are rounded one at a time, and each one's error is spread over those still to come, in the
directions that the layer's inputs make cheapest. The result is ordinary codes and scales. They use
two things that plain rounding leaves idle: the last code, and a scale's sign.
"""

from dataclasses import dataclass
from functools import partial

import torch

from modelkiln.quantization.calibrated.forward import blocks
from modelkiln.reference.layerwise import times
from modelkiln.weights.formats import Format

_BLOCK = 128
_HEAD_DAMPING = 0.3
_SHARES = {
    3: (0.7, 1.15, 10),
    4: (0.8, 1.15, 10),
    5: (0.91, 1.09, 7),
    6: (0.96, 1.05, 4),
    8: (1, 1.01, 2),
}
"""For each width, the scales to try, as shares of the one that just covers a group."""


@dataclass(frozen=True)
class QuantizedMatrix:
    codes: torch.Tensor
    scales: torch.Tensor
    form: Format

    def values(self) -> torch.Tensor:
        steps = self.scales
        if self.form.layout != "ft":
            steps = steps.repeat_interleave(self.form.group, 1)[:, : self.codes.shape[1]]
        return self.codes.float().sub_(self.form.zero).mul_(steps)


class Gptq:
    """Quantizes matrices whose inputs have this Hessian, which is already damped."""

    def __init__(self, hessian: torch.Tensor) -> None:
        self.order = hessian.diagonal().argsort(descending=True, stable=True)
        backwards = self.order.flip(0)
        # hessian = factor @ factor.T with `factor` upper triangular, in the order of rounding.
        self.factor = torch.linalg.cholesky(hessian[backwards[:, None], backwards]).flip(0, 1)
        self.cost = (self.factor.diagonal() ** 2)[self.order.argsort()]

    def solve(self, products: torch.Tensor) -> torch.Tensor:
        """The matrix that best maps the inputs to some targets, given targets.T @ inputs."""
        solve = partial(torch.linalg.solve_triangular, left=False)
        half = solve(self.factor.T, products[:, self.order], upper=False)
        solved: torch.Tensor = solve(self.factor, half, upper=True)
        return solved[:, self.order.argsort()]

    def whitened(self, inputs: torch.Tensor) -> torch.Tensor:
        """What is new in each column of some inputs, given those that are rounded after it."""
        own = inputs[:, self.order]
        solved: torch.Tensor = torch.linalg.solve_triangular(
            self.factor.T, own, upper=False, left=False
        )
        return solved[:, self.order.argsort()]

    def unseen_cost(self, inputs: torch.Tensor) -> torch.Tensor:
        """Each column's `cost` on further inputs like those of the Hessian, with no damping."""
        whitened = self.whitened(inputs)
        cost: torch.Tensor = (optimism(whitened) @ whitened.square()) * self.cost
        return cost

    def round(self, weights: torch.Tensor, form: Format) -> QuantizedMatrix:
        scales = torch.cat([best_scales(rows, self.cost, form) for rows in blocks(weights, 2**17)])
        low, high = _limits(form)
        group = (self.order // _group_size(weights, form)).tolist()
        wanted, steps = weights.T[self.order].contiguous(), scales.T.contiguous()
        inverses = torch.where(steps == 0, 0, 1 / steps)
        feedback = (self.factor / self.factor.diagonal()).T.contiguous()
        aims, codes, errors = wanted.clone(), torch.empty_like(wanted), torch.empty_like(wanted)
        for start in range(0, len(wanted), _BLOCK):
            stop = min(start + _BLOCK, len(wanted))
            for i in range(start, stop):
                aim = torch.addmv(aims[i], errors[start:i].T, feedback[i, start:i])
                codes[i] = aim.mul_(inverses[group[i]]).round_().clamp_(low, high)
                torch.addcmul(wanted[i], codes[i], steps[group[i]], value=-1, out=errors[i])
            if stop < len(wanted):
                aims[stop:] += times(feedback[stop:, start:stop], errors[start:stop].T)
        codes = codes.add_(form.zero).to(torch.uint8)[self.order.argsort()]
        return QuantizedMatrix(codes.T.contiguous(), scales, form)


def optimism(whitened: torch.Tensor) -> torch.Tensor:
    """How much larger each input's error would be, had the Hessian been made without it."""
    return 1 / (1 - whitened.square().sum(1)).clamp(min=0.05)


def table_gptq(inputs: torch.Tensor) -> Gptq:
    """The quantizer of an output layer with these inputs, a token in each row."""
    across, identity = inputs.T.contiguous(), torch.eye(inputs.shape[1], device=inputs.device)
    # Their mean can be a hundred times their spread, and must not set the damping.
    spread = across.var(1, correction=0).mean() + 1e-3 * across.square().mean()
    return Gptq(times(across, across) / len(inputs) + _HEAD_DAMPING * spread * identity)


def _limits(form: Format) -> tuple[int, int]:
    return -form.zero, 2**form.bits - 1 - form.zero


def _group_size(weights: torch.Tensor, form: Format) -> int:
    return weights.shape[1] if form.layout == "ft" else form.group


def best_scales(weights: torch.Tensor, cost: torch.Tensor, form: Format) -> torch.Tensor:
    """For each group, the scale with the least rounding error, weighted by each column's cost."""
    size = _group_size(weights, form)
    padding = (0, -weights.shape[1] % size)
    groups = torch.nn.functional.pad(weights, padding).unflatten(1, (-1, size))
    cost = torch.nn.functional.pad(cost, padding).unflatten(0, (-1, size))
    low, high = _limits(form)
    # The largest weight goes to the end of the range that has a step more.
    end = low if -low > high else high
    full: torch.Tensor = groups.gather(2, groups.abs().argmax(2, keepdim=True)) / end
    best, least = full, torch.full_like(full, torch.inf)
    shares = (0.3, 1.1, 17) if form.layout == "ft" else _SHARES[form.bits]
    for share in torch.linspace(*shares).tolist():
        scale = (full * share).to(torch.half if form.dtype == "float16" else torch.bfloat16).float()
        codes = (groups * torch.where(scale == 0, 0, 1 / scale)).round_().clamp_(low, high)
        error = codes.mul_(scale).sub_(groups)
        loss = error.square_().mul_(cost).sum(2, keepdim=True)
        best, least = torch.where(loss < least, scale, best), torch.minimum(loss, least)
    return best[:, :, 0]
