"""Holds what has no KV cache, which is an encoder or an image tower, to the CPU's."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np

from modelkiln._util.tensors import Array
from modelkiln._util.text import read_json
from modelkiln.kit.tolerance import require_close
from modelkiln.runtime.engine.model import Model
from modelkiln.runtime.engine.vm import to_numpy
from modelkiln.runtime.pooling.encoder import Encoder, Input
from modelkiln.runtime.pooling.settings import Pooling

POOLING = "pooling.json"
"""The file by which a kit's embedder or reranker is known."""
INPUTS = [Input([7]), Input(list(range(5, 135)), [0] * 60 + [1] * 70), Input([9, 8, 7, 400] * 4)]


def padded_states(encoder: Encoder, inputs: Sequence[Input]) -> Array:
    """The states that `prefill` gives, as MLC's engine calls it, without those of the padding."""
    lengths = np.array([len(each.ids) for each in inputs])
    mask = np.arange(lengths.max()) < lengths[:, None]
    ids = np.zeros(mask.shape, int)
    ids[mask] = np.concatenate([each.ids for each in inputs])
    given = (encoder.vm.tensor(values, "int32") for values in (ids, mask))
    return np.asarray(to_numpy(encoder.vm["prefill"](*given, encoder.params))[mask], np.float32)


def check_encoder(folder: Path, threads: int) -> float:
    """Holds cuda.so to cpu.so, for a batch and for inputs alone. Returns the greatest error."""
    load = partial(Encoder, folder, pooling=Pooling(**read_json(folder / POOLING)), threads=threads)
    cpu, gpu = load(folder / "cpu.so"), load(folder / "cuda.so", gpu=True)
    got = {
        "A batch": (gpu.states(INPUTS), INPUTS),
        "A short input": (gpu.states(INPUTS[2:]), INPUTS[2:]),
    }
    if gpu.metadata["token_types"]:
        plain = [Input(each.ids[:20]) for each in INPUTS]
        got["A padded batch"] = padded_states(gpu, plain), plain
    return max(
        require_close(f"{what}, against the CPU's,", states, cpu.states(inputs), 0.01)
        for what, (states, inputs) in got.items()
    )


def check_tower(gpu: Model, cpu: Model) -> float:
    """Holds a tile's embeddings, and the logits after it, to the CPU's."""
    side = gpu.metadata["vision"]["tile"]
    pixels = np.random.default_rng(0).uniform(-1, 1, (side, side, 3))

    def logits(model: Model) -> Array:
        model.prefill([5, 6, 7])
        model.forward_tile(0, pixels)
        return model.logits_after([8, 9])

    got, expected = (model.tile_embeddings(pixels).astype(np.float32) for model in (gpu, cpu))
    return max(
        require_close("The image tower, against the CPU's,", got, expected, 0.01),
        require_close("A step after an image, against the CPU's,", logits(gpu), logits(cpu), 0.01),
    )
