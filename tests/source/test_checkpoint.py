import json
import os
import pickle
import zipfile

import numpy as np
import pytest
import torch
from safetensors.numpy import save_file

from modelkiln.errors import InputError
from support.models import (
    case,
    case_tensors,
    converted,
    edit_json,
    edit_tensors,
    shard_bytes,
    write_model,
)
from support.reference import measure

DOWN = "model.layers.1.mlp.down_proj.weight"


def result(source, quantization="q4f16_ft"):
    converted(source, quantization, source / "out")
    return shard_bytes(source / "out")


def save_torch(tensors, path, dtype=torch.bfloat16, **options):
    # Some are views: transposed, or at an offset in a larger storage.
    state = {
        name: torch.from_numpy(values.astype("float32")).to(dtype)
        for name, values in tensors.items()
    }
    state = {
        name: t.t().contiguous().t() if "mlp" in name else torch.cat([t, t])[len(t) :]
        for name, t in state.items()
    }
    torch.save(torch.nn.Module().state_dict(destination=None) | state, path, **options)


def sharded(tensors, folder, whole, save):
    names = {name: f"part-{n % 3}{os.path.splitext(whole)[1]}" for n, name in enumerate(tensors)}  # noqa: PTH122
    for file in set(names.values()):
        save({name: tensors[name] for name in names if names[name] == file}, folder / file)
    edit_json(folder / f"{whole}.index.json", weight_map=names)


def as_dtype(dtype):
    return lambda t, f: save_file(
        {n: v.astype(dtype) for n, v in t.items()}, f / "model.safetensors"
    )


def renamed(rename):
    return lambda t, f: save_file({rename(n): v for n, v in t.items()}, f / "model.safetensors")


FORMS = {
    "float16": as_dtype("float16"),
    "float32": as_dtype("float32"),
    "sharded": lambda t, f: sharded(t, f, "model.safetensors", save_file),
    "bin": lambda t, f: save_torch(t, f / "pytorch_model.bin"),
    "old bin": lambda t, f: save_torch(
        t, f / "pytorch_model.bin", torch.float32, _use_new_zipfile_serialization=False
    ),
    "sharded bin": lambda t, f: sharded(t, f, "pytorch_model.bin", save_torch),
    "stray buffers": lambda t, f: save_file(
        t | {"x.rotary_emb.inv_freq": np.ones(4), "h.0.attn.bias": np.ones(3, bool)},
        f / "model.safetensors",
    ),
    "value head": lambda t, f: save_file(
        t | {"v_head.summary.weight": np.ones((1, 4))}, f / "model.safetensors"
    ),
    "biases of zero": lambda t, f: save_file(
        t | {"model.layers.0.mlp.up_proj.bias": np.zeros(4)}, f / "model.safetensors"
    ),
    "no prefix": renamed(lambda name: name.removeprefix("model.")),
    "compiled": renamed(lambda name: f"_orig_mod.{name}"),
    "compiled by layer": renamed(lambda name: name.replace(".0.", ".0._orig_mod.")),
    "wrapped by PEFT and DDP": renamed(lambda name: f"module.base_model.model.{name}"),
    "stored output layer": lambda t, f: save_file(
        t | {"lm_head.weight": next(iter(t.values()))}, f / "model.safetensors"
    ),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", ["llama3", "gpt2"])
def test_every_form_of_a_checkpoint_converts_alike(tmp_path, name, form):
    source = write_model(tmp_path, name)
    expected = result(source)
    (source / "model.safetensors").unlink()
    FORMS[form](case_tensors(name), source)
    assert result(source) == expected
    design = converted(source, "q0f16", source / "out")
    assert measure(source, design, source / "out")["kl"] < 1e-6, "transformers reads another model"


def test_gpt2_names_may_have_their_prefix(tmp_path):
    expected = result(write_model(tmp_path, "gpt2"))
    save_file(
        {f"transformer.{n}": v for n, v in case_tensors("gpt2").items()},
        tmp_path / "model.safetensors",
    )
    assert result(tmp_path) == expected


def test_safetensors_win_over_a_pickle(tmp_path):
    expected = result(write_model(tmp_path))
    (tmp_path / "pytorch_model.bin").write_bytes(b"not even a pickle")
    assert result(tmp_path) == expected


@pytest.mark.parametrize("zipped", [True, False])
def test_pickled_code_is_refused_and_not_run(tmp_path, zipped):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (write_model(tmp_path) / "model.safetensors").unlink()
    (tmp_path / "pytorch_model.bin").write_bytes(pickle.dumps(Trap()))
    if zipped:
        with zipfile.ZipFile(tmp_path / "pytorch_model.bin", "w") as archive:
            archive.writestr("model/data.pkl", pickle.dumps(Trap()))
    with pytest.raises(InputError, match=r"would run posix\.mkdir"):
        result(tmp_path)
    assert not (tmp_path / "ran").exists()


def one_value(value):
    return lambda tensors: tensors[DOWN].__setitem__((77, 5), value)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda t: t.pop(DOWN), f"{DOWN} is missing"),
        (
            lambda t: t.update({DOWN: t[DOWN][:64]}),
            rf"{DOWN} is \(64, 256\) and should be \(128, 256\)",
        ),
        (lambda t: t.update({DOWN: t[DOWN].astype("int32")}), f"{DOWN} is int32"),
        (one_value(np.nan), f"{DOWN} holds NaN"),
        (one_value(-np.inf), f"{DOWN} holds infinity"),
        (one_value(-65536), f"{DOWN} holds 65536, past float16"),
    ],
    ids=range(6),
)
def test_a_bad_tensor_is_refused_by_name(tmp_path, damage, cause):
    edit_tensors(write_model(tmp_path), damage)
    with pytest.raises(InputError, match=cause):
        result(tmp_path)


ONES = np.ones(8, "float32")


@pytest.mark.parametrize(
    ("added", "cause"),
    [
        ("model.layers.0.self_attn.q_norm.weight", "no place to: model.layers.0.self_attn.q_norm"),
        ("model.layers.0.mlp.up_proj.bias", "no place to: model.layers.0.mlp.up_proj.bias"),
        ("model.layers.2.input_layernorm.weight", "no place to: model.layers.2.*num_hidden_layers"),
        ("lm_head.bias", "no place to: lm_head.bias"),
        ("score.weight", "no place to: score.weight"),
        ("norm.weight", "has both .*norm.weight and .*norm.weight, which are two sets"),
        ("model.layers.0.mlp.up_proj.lora_A.default.weight", "LoRA adapter that was never merged"),
        (f"{DOWN}.absmax", "packed by bitsandbytes"),
        ("model.layers.0.mlp.up_proj.biases", "packed by MLX"),
        ("model.layers.0.mlp.up_proj.qweight", "packed by GPTQ"),
        (f"{DOWN}_scale_inv", "packed as FP8"),
    ],
)
def test_a_tensor_that_the_family_has_no_place_for_is_refused_by_its_cause(tmp_path, added, cause):
    edit_tensors(write_model(tmp_path), lambda tensors: tensors.update({added: ONES}))
    with pytest.raises(InputError, match=cause):
        result(tmp_path)


@pytest.mark.parametrize(
    ("name", "embedding", "head"),
    [
        ("llama3", "model.embed_tokens.weight", "lm_head.weight"),
        ("gpt2", "wte.weight", "lm_head.weight"),
        ("gpt_neox", "gpt_neox.embed_in.weight", "embed_out.weight"),
    ],
)
def test_a_tied_model_with_an_output_layer_of_its_own_is_refused(tmp_path, name, embedding, head):
    def train_one_row(tensors):
        tensors[head] = tensors[embedding].copy()
        tensors[head][-1] *= 2

    expected = result(write_model(tmp_path, name, tie_word_embeddings=True))
    edit_tensors(tmp_path, lambda tensors: tensors.update({head: tensors.pop(embedding)}))
    assert result(tmp_path) == expected
    assert measure(tmp_path, converted(tmp_path, "q0f16", tmp_path), tmp_path)["kl"] < 1e-6
    edit_tensors(write_model(tmp_path, name, tie_word_embeddings=True), train_one_row)
    with pytest.raises(InputError, match=f"{head} differs .* tie_word_embeddings"):
        result(tmp_path)


@pytest.mark.parametrize("form", ["float16", "bin", "old bin"])
@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: data[:-100], "is truncated"),
        (lambda data: data[:20], "is truncated"),
        (
            lambda _: b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n",
            "is a Git LFS pointer",
        ),
    ],
    ids=["end", "header", "pointer"],
)
def test_a_bad_file_is_refused_by_name(tmp_path, form, damage, cause):
    (write_model(tmp_path) / "model.safetensors").unlink()
    FORMS[form](case_tensors("llama3"), tmp_path)
    (path,) = [p for p in tmp_path.iterdir() if p.suffix != ".json"]
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(InputError, match=f"{path.name} {cause}"):
        result(tmp_path)


@pytest.mark.parametrize(
    ("offsets", "cause"),
    [
        (lambda begin, end: [begin - 2, end - 2], "overlap"),
        (lambda begin, end: [begin + 0.5, end + 0.5], "not all whole numbers"),
        (lambda begin, end: [float(begin), float(end)], "not all whole numbers"),
        (lambda begin, end: [-2, end - begin - 2], "not all whole numbers"),
        (lambda begin, end: [begin, end - 2], "do not fit its shape"),
    ],
    ids=range(5),
)
def test_offsets_that_safetensors_forbids_are_refused(tmp_path, offsets, cause):
    path = write_model(tmp_path) / "model.safetensors"
    data = path.read_bytes()
    length = int.from_bytes(data[:8], "little")
    header = json.loads(data[8 : 8 + length])
    header[DOWN]["data_offsets"] = offsets(*header[DOWN]["data_offsets"])
    edited = json.dumps(header).encode()
    path.write_bytes(len(edited).to_bytes(8, "little") + edited + data[8 + length :])
    with pytest.raises(InputError, match=f"model.safetensors is damaged: .*{cause}"):
        result(tmp_path)


def test_an_absent_shard_is_named(tmp_path):
    (write_model(tmp_path) / "model.safetensors").unlink()
    FORMS["sharded"](case_tensors("llama3"), tmp_path)
    (tmp_path / "part-1.safetensors").unlink()
    with pytest.raises(InputError, match=r"lacks part-1\.safetensors"):
        result(tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_may_have_any_encoding(tmp_path, encoding):
    expected = result(write_model(tmp_path))
    (tmp_path / "config.json").write_text(json.dumps(case("llama3")["config"]), encoding)
    assert result(tmp_path) == expected
