"""Feeds an engine, and records what it does."""

from modelkiln.manifest.sampling import Sampling
from modelkiln.runtime.engine.sampling import Sampler

TURN_END = 7


def turn(draw, length):
    return [*draw.choices(range(8, 500), k=length - 1), TURN_END]


class Recorder(Sampler):
    def __init__(self, seed, params=None):
        super().__init__(params or Sampling(), seed=seed)
        self.logits = []

    def sample(self, logits):
        self.logits.append(logits.tobytes())
        return super().sample(logits)


def spy_on_steps(model, monkeypatch):
    """The list to which each step's function and tokens are added."""
    calls, step = [], model.step
    monkeypatch.setattr(model, "step", lambda *a: calls.append(a[:2]) or step(*a))
    return calls


def finish(engine, *requests):
    for request in requests:
        engine.add(request)
    while engine.requests:
        engine.step()
    return requests
