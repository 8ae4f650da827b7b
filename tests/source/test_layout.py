import json

import numpy as np
import pytest
import torch
from safetensors.numpy import save_file

from modelkiln.errors import InputError
from modelkiln.source import open_source
from support.models import case_tensors, converted, write_model

SAFE, BIN = "model.safetensors", "pytorch_model.bin"
FIRST, SECOND = (f"model-0000{n}-of-00002.safetensors" for n in (1, 2))
WHOLE = {name: values.astype("float32") for name, values in case_tensors("llama3").items()}
OTHER = {name: values * 2 for name, values in WHOLE.items()}
HALVES = {FIRST: dict(list(WHOLE.items())[::2]), SECOND: dict(list(WHOLE.items())[1::2])}
INDEX = {f"{SAFE}.index.json": {"weight_map": {k: f for f, t in HALVES.items() for k in t}}}
CONSOLIDATED = {"layers.0.attention.wq.weight": np.ones(2)}
VALUE_HEAD = {"value_head.safetensors": {"v_head.summary.weight": np.ones((1, 4))}}


def folder_of(folder, files):
    (write_model(folder) / SAFE).unlink()
    for name, content in files.items():
        if name.endswith(".json"):
            (folder / name).write_text(json.dumps(content))
        elif name.endswith(".bin"):
            torch.save({k: torch.from_numpy(v).half() for k, v in content.items()}, folder / name)
        else:
            save_file(content, folder / name)
    return folder


@pytest.mark.parametrize(
    ("files", "chosen"),
    [
        ({BIN: WHOLE} | VALUE_HEAD, [BIN]),
        ({"gptq_model-4bit.safetensors": WHOLE} | VALUE_HEAD, ["gptq_model-4bit.safetensors"]),
        ({SAFE: WHOLE, BIN: WHOLE}, [SAFE]),
        ({SAFE: WHOLE} | INDEX, [SAFE]),
        (HALVES | VALUE_HEAD, [FIRST, SECOND]),
        ({SAFE: WHOLE, "consolidated.safetensors": CONSOLIDATED}, [SAFE]),
    ],
)
def test_other_files_beside_the_weights_are_left_aside(tmp_path, files, chosen):
    assert open_source(str(folder_of(tmp_path, files))).weight_files == chosen


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({BIN: WHOLE, "step-9.safetensors": OTHER}, f"two sets of weights: {BIN}, and step-9"),
        ({SAFE: WHOLE, "step-9.safetensors": OTHER}, "two sets .* step-9"),
        ({"a.safetensors": WHOLE, "b.safetensors": OTHER}, "two sets"),
        ({SAFE: OTHER} | HALVES | INDEX, f"two sets of weights: {SAFE}, and {FIRST}"),
        ({SAFE: WHOLE, BIN: OTHER}, f"two sets of weights: {SAFE}, and {BIN}"),
        ({FIRST: HALVES[FIRST]}, f"lacks the shard {SECOND}"),
        (HALVES | {SECOND: OTHER}, f"is in both {FIRST} and {SECOND}"),
        (VALUE_HEAD, "has no weights"),
    ],
)
def test_weights_that_are_not_one_whole_set_are_refused(tmp_path, files, cause):
    with pytest.raises(InputError, match=cause):
        open_source(str(folder_of(tmp_path, files))).tensors()


def test_on_the_hub_the_standard_name_decides_as_it_does_for_transformers(tmp_path, hub):
    hub.push("org/a", folder_of(tmp_path / "a", {SAFE: WHOLE, "step-9.safetensors": OTHER}))
    assert open_source("HF://org/a").weight_files == [SAFE]
    hub.push("org/b", folder_of(tmp_path / "b", {BIN: WHOLE, "step-9.safetensors": OTHER}))
    with pytest.raises(InputError, match="two sets"):
        open_source("HF://org/b").preview()


def test_a_file_that_was_never_pulled_is_no_second_set(tmp_path):
    (write_model(tmp_path) / "consolidated.safetensors").write_text("version https://git-lfs")
    assert open_source(str(tmp_path)).weight_files == [SAFE]


@pytest.mark.parametrize(
    "names",
    [
        ["consolidated.safetensors"],
        [f"consolidated-0000{n}-of-00002.safetensors" for n in (1, 2)],
        ["consolidated.00.pth"],
    ],
)
def test_mistrals_and_metas_own_files_are_named_as_the_cause(tmp_path, names):
    folder_of(tmp_path, dict.fromkeys(names, CONSOLIDATED) | {"params.json": {"dim": 2}})
    cause = f"has {names[0]}.* Mistral's or Meta's own format"
    with pytest.raises(InputError, match=cause):
        open_source(str(tmp_path)).tensors()
    (tmp_path / "config.json").unlink()
    with pytest.raises(InputError, match=cause):
        _ = open_source(str(tmp_path)).config


def test_mistrals_tensor_names_are_the_cause_under_any_file_name(tmp_path):
    source = folder_of(tmp_path / "source", {SAFE: CONSOLIDATED})
    with pytest.raises(InputError, match="tensor names of Mistral's or Meta's own format"):
        converted(source, "q0f16", tmp_path)


def test_a_processors_template_is_read_and_is_not_in_the_weights_key(tmp_path):
    commit = open_source(str(write_model(tmp_path))).commit
    (tmp_path / "chat_template.json").write_text("{}")
    source = open_source(str(tmp_path))
    assert (source.commit, "chat_template.json" in source.small_files) == (commit, True)
