"""A first pass through a tied model, whose table must be rounded before any of its layers."""

from dataclasses import dataclass

import torch

from modelkiln.quantization.calibrated.forward import Forward
from modelkiln.quantization.calibrated.progress import Progress
from modelkiln.quantization.calibrated.rotation import Stretch
from modelkiln.reference.layerwise import TABLE_ROWS, times

_TRIAL = (slice(8), slice(64))
"""The sequences and positions on which the stretch is tried."""
_DOMINANT = 0.02
"""The share of a state's squared length from which a channel dominates it."""
_CHANCE = 0.5
"""The most KL that one position counts. At a few, any small change has a large effect."""


@dataclass(frozen=True)
class Survey:
    last: torch.Tensor
    """The source's states after its last layer."""
    stretch: Stretch
    kl: float
    """The KL divergence that the stretch alone costs."""


def _longer(stretched: torch.Tensor, states: torch.Tensor) -> torch.Tensor:
    return torch.nanmean(stretched.norm(dim=2) / states.norm(dim=2))


def _stretches(factors: torch.Tensor, first: torch.Tensor, middle: torch.Tensor) -> list[Stretch]:
    """Two stretches to try, given the states that the first layer's two norms read.

    A norm divides by each token's length, which a stretch changes unevenly. It does so less if the
    channels that dominate get the average factor, and whether that is better depends on the model.
    """
    small = (middle / middle.norm(dim=2, keepdim=True)).square().nanmean((0, 1)) < _DOMINANT
    average = _longer(middle * small * factors, middle * small)
    evened = torch.where(small | average.isnan(), factors, average * factors.sign())

    def stretch(used: torch.Tensor) -> Stretch:
        attention_norm = _longer(first * factors, first) / factors
        mlp_norm = _longer(first * factors + (middle - first) * used, middle) / used
        return Stretch({"attention_norm": attention_norm, "mlp_norm": mlp_norm}, used)

    return [stretch(factors), stretch(evened)]


def survey(forward: Forward, ids: torch.Tensor, progress: Progress) -> Survey:
    final = forward.read(None)
    factors = final["final_norm"] / final["final_norm"].abs().median()
    wanted, places = ids.unique(return_inverse=True)
    states = forward.embed({"embed": forward.look_up("embed", wanted)}, places)
    first = forward.steps(0, forward.read(0), states, forward.batch(ids))
    middle = forward.mlp_input(0, states, first[1])
    batches = [forward.batch(own) for own in ids.split(4)]
    stretches = _stretches(factors, states, middle)
    trials = [states[_TRIAL] * factors] * len(stretches)
    tried = [forward.batch(ids[_TRIAL]) for _ in stretches]
    for number in range(len(forward.transformer.layers)):
        tensors = forward.read(number)
        trials = [
            forward.steps(number, tensors if number else stretch.first_layer(tensors), x, batch)[-1]
            for stretch, x, batch in zip(stretches, trials, tried, strict=True)
        ]
        pairs = zip(states.split(4), batches, strict=True)
        states = torch.cat([forward.steps(number, tensors, *own)[-1] for own in pairs])
        progress.advance("survey", 1 / len(forward.transformer.layers))
    exact = _log_probabilities(forward, states[_TRIAL])
    gaps = ((exact.exp() * (exact - _log_probabilities(forward, x))).sum(-1) for x in trials)
    costs = [float(gap.clamp(max=_CHANCE).mean()) for gap in gaps]
    return Survey(states, stretches[costs.index(min(costs))], min(costs))


def _log_probabilities(forward: Forward, states: torch.Tensor) -> torch.Tensor:
    last, table = forward.norm(forward.read(None), "final_norm", states), forward.head
    starts = range(0, table.shape[0], TABLE_ROWS)
    logits = torch.cat([times(last, forward.rows(table, n, n + TABLE_ROWS)) for n in starts], -1)
    return forward.final_logits(logits).log_softmax(-1)
