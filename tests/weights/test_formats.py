import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from modelkiln.errors import InputError
from modelkiln.runtime.shards import read_shards
from modelkiln.settings import load_settings
from modelkiln.weights.formats import QUANTIZATIONS, format_of
from modelkiln.weights.kernels import Kernels
from modelkiln.weights.packing import pack, read_rows, unpack
from support.models import converted, edit_tensors, write_model

PACKED = st.sampled_from([form for form in QUANTIZATIONS.values() if form.bits])


@given(PACKED, st.integers(1, 3), st.integers(1, 200), st.integers(0, 2**32))
def test_packing_round_trips(form, fours, columns, seed):
    columns = -(-columns // 64) * 64 if form.layout == "ft" else columns
    codes = np.random.default_rng(seed).integers(0, 2**form.bits, (4 * fours, columns), np.uint8)
    assert np.array_equal(unpack(pack(codes, form), form, columns), codes)


@given(PACKED, st.integers(1, 200), st.integers(-26, 13), st.integers(0, 2**32))
def test_the_kernels_round_as_numpy_does_in_the_models_dtype(form, columns, exponent, seed):
    columns = -(-columns // 64) * 64 if form.layout == "ft" else columns
    values = (np.random.default_rng(seed).standard_normal((4, columns)) * 2.0**exponent).astype(
        form.dtype
    )
    values[1] = 0
    size, kind = columns if form.layout == "ft" else form.run, values.dtype.type
    groups = np.pad(values, ((0, 0), (0, -columns % size))).reshape(4, -1, size)
    scales = np.abs(groups).max(2) / kind(form.largest)
    with np.errstate(all="ignore"):
        ratio = groups / scales[..., None]
    codes = np.rint(ratio) + form.zero if form.layout == "ft" else np.rint(ratio + kind(form.zero))
    codes = np.nan_to_num(codes).clip(0, form.zero + form.largest).reshape(4, -1)[:, :columns]
    words, found = Kernels(load_settings().cache).quantize(values, form)
    assert np.array_equal(found, scales)
    assert np.array_equal(words, pack(codes.astype(np.uint8), form))


@pytest.mark.parametrize("quantization", QUANTIZATIONS)
def test_rows_of_zeros_read_back_as_zeros(tmp_path, quantization):
    source = write_model(tmp_path / "source")
    names = ("model.embed_tokens.weight", "model.layers.0.mlp.down_proj.weight")
    edit_tensors(source, lambda tensors: [tensors[name][4:8].fill(0) for name in names])
    design = converted(source, quantization, tmp_path / "out")
    for param in (p for p in design.transformer.params() if p.name in names):
        rows = read_rows(
            read_shards(tmp_path / "out"), param, format_of(param, quantization), 0, 12
        )
        assert rows.any(axis=1).tolist() == [True] * 4 + [False] * 4 + [True] * 4


def test_sizes_that_ft_cannot_hold_are_refused(tmp_path):
    source = write_model(tmp_path / "source", intermediate_size=96)
    with pytest.raises(InputError, match=r"multiples of 64.*down_proj.*Use q4f16_1"):
        converted(source, "q4f16_ft", tmp_path / "out")
