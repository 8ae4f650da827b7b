"""q4f16_mix's layout, and its choice of widths."""

from itertools import product

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from modelkiln import families
from modelkiln.kit.models import MODELS
from modelkiln.runtime.shards import read_shards
from modelkiln.weights import mix
from modelkiln.weights.formats import TILED, Stored
from modelkiln.weights.packing import packed_rows, read_rows, stored_bits
from modelkiln.weights.shards import ShardWriter

LLAMA = families.describe(MODELS["llama-q4f16_mix"][0])
PLACES = ["embed", "0.qkv", "0.out", "0.up", "0.down"]
EVERY_CHOICE = [dict(zip(PLACES, own, strict=True)) for own in product(TILED, repeat=len(PLACES))]


@pytest.fixture(scope="module")
def sizes():
    return np.array([mix.size(LLAMA, bits) for bits in EVERY_CHOICE])


@pytest.mark.parametrize("width", TILED)
def test_any_rows_read_back_from_a_table_that_ends_inside_a_tile(tmp_path, width):
    table, form, random = LLAMA.params()[0], TILED[width], np.random.default_rng(0)
    codes = random.integers(0, 2**width, table.shape)
    scales = random.normal(size=(509, 3)).astype("float16")
    tensors = form.stored(table)
    assert tensors[0] == Stored("model.embed_tokens.q_tiles", "uint32", (512, 6 * width))
    writer = ShardWriter(tmp_path, tensors, lambda _: None)
    for rows in (slice(48, None), slice(0, 48)):
        for tensor, part in zip(tensors, packed_rows(codes[rows], scales[rows], form), strict=True):
            writer.write(tensor.name, rows.start, part)
    writer.close()
    shards, values = read_shards(tmp_path), (codes - form.zero) * scales.astype("f4").repeat(64, 1)
    assert stored_bits(shards, LLAMA.params()) == {"embed": width}
    for start, stop in ((0, 509), (15, 17), (508, 509)):
        np.testing.assert_array_equal(
            read_rows(shards, table, form, start, stop), values[start:stop]
        )


@settings(max_examples=30)
@given(st.lists(st.floats(0, 1), min_size=5, max_size=5), st.floats(0, 1.1))
def test_no_other_choice_within_the_budget_has_less_kl(sizes, costs, share):
    budget = int(sizes.min() + share * np.ptp(sizes))
    kls = 4.0 ** (4 - np.array([[*bits.values()] for bits in EVERY_CHOICE])) @ costs
    bits, kl = mix.allocate(LLAMA, dict(zip(PLACES, costs, strict=True)), budget)
    assert mix.size(LLAMA, bits) <= budget
    assert kl == pytest.approx(kls[EVERY_CHOICE.index(bits)])
    assert kl == pytest.approx(kls[sizes <= budget].min())


def test_sizes_that_are_rounded_for_the_search_stay_within_the_budget(monkeypatch, sizes):
    monkeypatch.setattr(mix, "_STEPS", 20)
    for budget in np.linspace(sizes.min(), sizes.max(), 40, dtype=int).tolist():
        bits, _ = mix.allocate(LLAMA, dict.fromkeys(PLACES, 1.0), budget)
        assert 0.8 * budget < mix.size(LLAMA, bits) <= budget


def test_a_matrix_that_fills_no_tiles_has_no_choice():
    config = MODELS["llama-q4f16_mix"][0] | {"intermediate_size": 72}
    assert [*mix.units(families.describe(config))] == PLACES[:3]
