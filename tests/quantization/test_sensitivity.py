"""The estimate of what rounding each matrix costs, against the KL that it does cost."""

from unittest.mock import patch

import numpy as np
import pytest

from modelkiln import families
from modelkiln.quantization.calibrated import model
from modelkiln.settings import load_settings
from modelkiln.source import open_source
from modelkiln.weights import mix
from modelkiln.weights.change_of_basis import ChangeOfBasis
from modelkiln.weights.design import own_design
from support.models import CASES, NEWEST, edit_tensors, shard_bytes, write_model
from support.reference import measure

SAMPLE = np.random.default_rng(1).integers(0, 512, (16, 64)).tolist()


def calibrated(source, output, share):
    """The widths, costs and expected KL, at a share of the way from the least size to the most."""
    opened = open_source(str(source))
    transformer = families.describe(opened.config)
    smallest, largest = mix.size_range(transformer)
    budget = int(smallest + share * (largest - smallest))
    output.mkdir()
    calibration = model.Calibration(
        transformer, opened.tensors(), "q4f16_mix", output, load_settings(), budget
    )
    with patch.object(mix, "allocate", wraps=mix.allocate) as allocate:
        calibration.run(model.CalibrationSet(SAMPLE))
    assert sum(map(len, shard_bytes(output))) <= budget
    costs = allocate.call_args.args[1]
    return calibration.bits, costs, mix.allocate(transformer, costs, budget)[1]


def kl(source, output):
    design = own_design(open_source(str(source)).config, "q4f16_mix", {}, None)
    return measure(source, design, output)["kl"]


@pytest.mark.parametrize("name", [*CASES, *NEWEST])
def test_every_matrix_is_measured_and_the_sum_foretells_the_kl(tmp_path, name):
    source = write_model(tmp_path / "source", name)
    _, costs, expected = calibrated(source, tmp_path / "out", 0.15)
    units = mix.units(families.describe(open_source(str(source)).config))
    assert min(costs[place] for place in units) > 0
    assert 0.5 < kl(source, tmp_path / "out") / expected < 2


def test_the_bits_go_where_they_count_and_to_the_same_places_each_time(tmp_path):
    def skew(tensors):
        tensors["model.layers.0.mlp.down_proj.weight"] *= 8
        tensors["model.layers.1.mlp.down_proj.weight"] /= 32

    edit_tensors(source := write_model(tmp_path / "source"), skew)
    bits, *_ = calibrated(source, tmp_path / "a", 0.3)
    assert min(bits["0.up"], bits["0.down"]) >= 5
    assert bits["1.up"] == bits["1.down"] == 3
    calibrated(source, tmp_path / "b", 0.3)
    assert shard_bytes(tmp_path / "a") == shard_bytes(tmp_path / "b")


@pytest.mark.parametrize(("share", "rotated"), [(0, True), (1, False)])
def test_a_tied_model_is_not_rotated_where_that_would_be_most_of_its_kl(tmp_path, share, rotated):
    calibrated(write_model(tmp_path / "source"), tmp_path / "out", share)
    assert ("stream" in ChangeOfBasis.load(tmp_path / "out").arrays) == rotated
