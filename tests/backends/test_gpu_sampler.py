"""The GPU's sampler, against the probabilities of the host's."""

from functools import partial
from types import SimpleNamespace

import numpy as np

from modelkiln.backends.native.cuda import sampling
from modelkiln.manifest.sampling import Sampling
from modelkiln.runtime.engine import draws
from modelkiln.runtime.engine.sampling import Sampler
from support import CUDA
from support.kernels import run_kernel

VOCAB, PADDED, DRAWS = 2500, 2560, 25
LOGITS = np.random.default_rng(0).normal(0, 4, (3, PADDED)).astype("float32")
LOGITS[:, VOCAB:], LOGITS[2, 77] = 99, np.nan
BEST = np.argsort(-LOGITS[1, :VOCAB]).tolist()
ODD = SimpleNamespace(allowed=lambda: np.arange(VOCAB) % 2 == 1, accept=lambda _: True)
SETTINGS = [
    ({"temperature": 0, "suppress_tokens": [BEST[0], 9999]}, None),
    ({"temperature": 0.7}, None),
    ({"temperature": 3, "top_k": 4}, ODD),
    ({"temperature": 1.5, "top_p": 0.5, "repetition_penalty": 1.2}, None),
    ({"temperature": 2, "top_k": 30, "top_p": 0.6, "min_p": 0.5}, None),
    ({"top_k": 10**30, "top_p": 0, "frequency_penalty": 2, "presence_penalty": 1}, None),
    ({"min_p": 0.1, "sequence_bias": [([BEST[50]], 9.0)], "no_repeat_ngram_size": 1}, None),
]


def test_evenly_spread_draws_give_each_token_its_probability(tmp_path):
    wanted, listed = [], []
    for params, grammar in SETTINGS:
        sampler = Sampler(Sampling(**params), BEST[1:3], grammar=grammar)
        sampler.accept(BEST[0])
        wanted.append(np.bincount(*sampler.candidates(LOGITS[1, :VOCAB]), minlength=VOCAB))
        draw = sampler.draw(VOCAB)
        listed += [(1, draw._replace(uniform=u)) for u in np.linspace(0, 1 - 2**-24, DRAWS)]
    nothing = draws.Draw(allowed=np.zeros(VOCAB, bool))
    listed += [(0, draws.Draw(1, top_k=1)), (2, draws.Draw()), (0, nothing)]

    call = [LOGITS, *draws._pack(listed), np.zeros((len(listed), 2), "int32")]
    ((*_, drawn),) = run_kernel(partial(sampling.kernel, VOCAB), CUDA, tmp_path, [call])
    for probs, tokens in zip(wanted, drawn[:-3, 0].reshape(-1, DRAWS), strict=True):
        assert probs[tokens].all()
        np.testing.assert_allclose(np.bincount(tokens, minlength=VOCAB), DRAWS * probs, atol=1.5)
    assert drawn[-3:, 0].tolist() == [LOGITS[0, :VOCAB].argmax(), -1, -1]
    weights = np.exp(LOGITS[0, :VOCAB].astype(float))
    np.testing.assert_allclose(drawn.view("f4")[-3, 1], weights.max() / weights.sum(), rtol=1e-5)


def test_parameters_that_it_lacks_are_left_to_the_host():
    for params in ({"typical_p": 0.5}, {"exponential_decay_length_penalty": (2, 1.3)}):
        assert Sampler(Sampling(**params)).draw(VOCAB) is None
