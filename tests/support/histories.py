"""Takes a library through every way in which an engine builds up and takes back a sequence."""

import numpy as np

from modelkiln.kit.checks import ACTIVE
from modelkiln.kit.models import WINDOW
from modelkiln.runtime.engine.checks import logits_in_mlc
from modelkiln.runtime.engine.model import Model


def every_kind_of_step(folder, gpu):
    """What each row of logits follows: its kind of step, and all the tokens before it."""
    model = Model(folder, folder / "library.so", threads=1, gpu=gpu, sequences=3)
    random, held, found = np.random.default_rng(0), {n: [] for n in range(3)}, []

    def tokens(count):
        return random.integers(3, ACTIVE - 1, count).tolist()

    def step(what, function, counts):
        new = {sequence: tokens(count) for sequence, count in counts.items()}
        rows = iter(model.step(function, new))
        for sequence, own in new.items():
            for end in range(1, len(own) + 1) if function == "verify" else [len(own)]:
                found.append((what, held[sequence] + own[:end], next(rows)))
            held[sequence] = held[sequence] + own

    def reject(sequence, count):
        model.pop_tokens(sequence, count)
        held[sequence] = held[sequence][:-count]

    step("a first chunk", "prefill", {0: 2})
    step("further chunks", "prefill", {0: WINDOW + 21})
    model.checkpoint(0, "prefix")
    prefix = held[0]
    step("past three windows", "prefill", {0: 2 * WINDOW})
    step("decoding", "decode", {0: 1})
    model.fork(0, 1, len(prefix), "prefix")
    held[1] = prefix
    step("a cached prefix", "prefill", {1: 5})
    step("a batch", "batch_prefill", {2: 19, 0: 3, 1: 33})
    step("a batch", "batch_decode", {0: 1, 1: 1, 2: 1})
    step("a draft", "verify", {1: 1, 0: 8})
    reject(0, 3)
    step("a rejected draft", "verify", {0: 8})
    reject(0, 7)
    step("a rejected draft", "batch_decode", {0: 1, 1: 1})
    step("a draft", "verify", {0: 4})
    reject(0, 1)
    step("a rejected draft", "prefill", {0: 17})
    if model.metadata["kv_state_kind"] != "none":
        prompts = [tokens(WINDOW + 9), tokens(4)]
        found += zip(["MLC's functions"] * 2, prompts, logits_in_mlc(model, prompts), strict=True)
    return found
