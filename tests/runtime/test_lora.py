"""Adapters in a CPU's library and in the engine."""

import random

import numpy as np
import pytest

from modelkiln.errors import CheckError
from modelkiln.kit.checks import adapter_steps
from modelkiln.kit.models import WITH_ADAPTERS, write_adapters
from modelkiln.reference import compare
from modelkiln.reference.adapted import Adapted
from modelkiln.runtime.chat.detokenizer import Detokenizer
from modelkiln.runtime.chat.prompter import load_tokenizer
from modelkiln.runtime.engine.lora import LowRank, loaded_bytes, read_adapter, save_adapter
from modelkiln.runtime.engine.model import Model
from modelkiln.runtime.engine.request import Request
from modelkiln.runtime.engine.scheduler import Engine
from modelkiln.runtime.engine.vm import shape_of
from modelkiln.runtime.probe import relative_error
from support import THREADS
from support.engines import TURN_END, Recorder, finish, turn
from support.models import write_tokenizer
from support.reference import SEQUENCES, stored
from support.shapes import prepare

NAMES = ["narrow", "wide"]


@pytest.fixture(scope="module", params=WITH_ADAPTERS)
def built(request, tmp_path_factory):
    design = prepare(folder := tmp_path_factory.mktemp("lora"), request.param)
    write_adapters(folder, design.transformer)
    write_tokenizer(folder, size=500)
    return folder, design


def load(folder, adapters=NAMES):
    options = {"threads": THREADS, "capacity": 1024, "sequences": 6, "adapters": adapters}
    return Model(folder, folder / "cpu.so", **options)


@pytest.mark.parametrize("name", NAMES)
def test_a_library_adds_what_transformers_adds(built, name):
    (folder, design), tokens = built, [token % 500 for token in SEQUENCES[0]]
    model = load(folder)
    terms = read_adapter(folder / f"adapter-{name}.npz", model.metadata["lora"]["modules"])
    if design.transformer.norm == "rms":  # transformers' model has no bias there to take A's
        terms = [term and LowRank(term.a, term.b, 0 * term.bias) for term in terms]
    terms[-1] = terms[-1] and LowRank(terms[-1].a, terms[-1].b, 0 * terms[-1].bias)
    save_adapter(folder / "adapter-tried.npz", terms)
    adapted = Adapted.of(stored(folder / "source", design, folder), terms)
    (expected,), _ = compare.trial_logits(adapted, tokens, [len(tokens)])
    assert relative_error(load(folder, ["tried"]).logits_after(tokens, "tried"), expected) < 0.005
    assert relative_error(model.logits_after(tokens), expected) > 0.1


def test_an_adapter_takes_the_memory_that_is_planned_and_leaves_the_base_its_bits(built):
    model = load(folder := built[0])
    shapes = model.metadata["lora"]["modules"]
    for name, tensor in zip(NAMES, model._adapters._tensors, strict=True):
        ranks = [t.rank if t else 0 for t in read_adapter(folder / f"adapter-{name}.npz", shapes)]
        assert 2 * shape_of(tensor)[0] == loaded_bytes(ranks, shapes)
    beside, alone = adapter_steps(model, [None, *NAMES]), adapter_steps(load(folder, []), [None])
    of_first_sequence = [0, 3, 7, 8, 10]
    assert np.array_equal(beside[of_first_sequence], alone[of_first_sequence])


def test_a_mixed_batch_gives_each_its_own_bits_and_no_adapter_gets_anothers_prefix(built):
    folder, draw = built[0], random.Random(0)
    model, tokenizer = load(folder), load_tokenizer((folder / "tokenizer.json").read_text())
    shared, chosen = turn(draw, 70), [None, "narrow", "wide"] * 2
    prompts = [shared + [9, 8, 7, 6] * (2 + n) for n in range(len(chosen))]

    def requests():
        return [
            Request(prompt, 12, Recorder(n), Detokenizer(tokenizer, []), adapter=adapter)
            for n, (prompt, adapter) in enumerate(zip(prompts, chosen, strict=True))
        ]

    plain = Engine(model, [TURN_END], prefix_caching=False, speculation=False)
    alone = [finish(plain, request)[0] for request in requests()]
    together = finish(Engine(model, [TURN_END]), *requests())
    assert [r.sampler.logits for r in together] == [r.sampler.logits for r in alone]
    assert [r.cached_tokens for r in together] == [0, 0, 0, 70, 70, 70]


def test_an_adapter_of_another_model_is_refused_before_it_is_used(built):
    term = LowRank(np.ones((2, 8)), np.ones((8, 2)), np.zeros(2))
    save_adapter(built[0] / "adapter-other.npz", [term] * 8)
    with pytest.raises(CheckError, match="does not fit the library"):
        load(built[0], ["other"])
