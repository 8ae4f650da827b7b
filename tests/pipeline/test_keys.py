"""Keys decide what is rebuilt, so an upgrade may change none by accident.

data/keys.json holds what a release made of these requests, for the builder in data/toolchain.json.
Add cases to it, and change a value only along with the revision that is meant to change it.
"""

import copy
import dataclasses
import json
import re
from dataclasses import replace

import pytest

from modelkiln.backends.toolchain import Toolchain
from modelkiln.families.layer import Experts
from modelkiln.families.rope import Rope
from modelkiln.kit.models import design_of
from modelkiln.pipeline import keys
from modelkiln.runtime.pooling.settings import Pooling
from modelkiln.weights.design import own_design
from support import DATA, task, write_manifest
from support.delivery import plan, this_toolchain
from support.models import NEWEST, case, edit_json, write_model

PINNED = json.loads((DATA / "keys.json").read_text())
BUILDER = (DATA / "toolchain.json").read_text()
ITS_TEXT = "f1d39816a5a57d83dd90dd56e24af4f01d4b3dcc7357bc4f1e91c2dd48a1cc78"
"""The SHA-256 of the calibration text that shipped with that builder."""
OURS = ["x86_64-cpu", {"target": "aarch64-cu126-sm87", "compiler": "tvm"}]
THEIRS = ["x86_64-cu130-sm90"]
YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}

# The model, the changes to its config.json, and the task.
REQUESTS = {
    "llama2": ("llama2", {}, {"quantization": "q0f16"}),
    "llama3": ("llama3", {}, {"quantization": "q4f16_ft", "targets": OURS + THEIRS}),
    "qwen2": ("qwen2", {}, {"quantization": "q4f16_0", "conv_template": "chatml"}),
    "qwen2 with a window and yarn": (
        "qwen2",
        {"use_sliding_window": True, "sliding_window": 256, "rope_scaling": YARN},
        {},
    ),
    "gemma2": ("gemma2", {}, {"targets": OURS + THEIRS}),
    "gemma2 inside its window": ("gemma2", {"sliding_window": 4096}, {}),
    "phi3": ("phi3", {}, {"quantization": "q4f32_1"}),
    "phi3 with a window": ("phi3", {"sliding_window": 256}, {}),
    "gpt_neox": ("gpt_neox", {}, {"quantization": "q3f16_1"}),
    "gpt2": ("gpt2", {}, {}),
    "gpt2 scaled by layer": (
        "gpt2",
        {"scale_attn_weights": False, "scale_attn_by_inverse_layer_idx": True},
        {},
    ),
    "a profile": ("llama3", {}, {"max_input_length": 64, "max_total_length": 128}),
    "quality limits": ("llama3", {}, {"quality": {"max_regression": 2}}),
    "calibrated": ("llama3", {}, {"calibrate": True}),
    "sharded": (
        "llama2",
        {},
        {"targets": THEIRS, "overrides": {"q4f16_1": {"tensor_parallel_shards": 2}}},
    ),
    "a template of mlc-llm's": ("llama2", {}, {"conv_template": "dolly"}),
    "a quantization of mlc-llm's": ("llama2", {}, {"quantization": "q4f16_2", "targets": THEIRS}),
    "a family of mlc-llm's": (
        "llama2",
        {"model_type": "olmo", "transformers_version": "4.0"},
        {"targets": THEIRS},
    ),
}

FOUR = ("gemma2", "llama3", "calibrated", "a quantization of mlc-llm's")


@pytest.fixture
def keys_of(hub, tmp_path, folder_store, monkeypatch):
    monkeypatch.setenv("KILN_CALIBRATION", "light")  # the one effort that the first release had
    monkeypatch.setattr("modelkiln.quantization.Calibrated.text_sha256", lambda _: ITS_TEXT)

    def planned(request, toolchain=None):
        name, config, changes = REQUESTS[request]
        source, repo = write_model(tmp_path / request, name), "org/" + re.sub(r"\W", "-", request)
        edit_json(source / "config.json", **config)
        hub.push(repo, source, commit="c0" * 20)
        path = write_manifest(tmp_path, task(f"HF://{repo}", **({"targets": OURS} | changes)))
        (decision,) = plan(
            path, folder_store, toolchain or Toolchain.model_validate_json(BUILDER)
        ).decisions
        assert decision.job, decision.why
        job = decision.job
        return {
            "build": job.key,
            "weights": job.weights.key,
            "libraries": {library.target: library.key for library in job.libraries},
            "request": keys.request(job.spec),
            "limits": keys.limits(job.spec),
        }

    return planned


@pytest.mark.parametrize("request_", REQUESTS)
def test_a_request_has_the_keys_that_it_was_released_with(keys_of, request_):
    assert keys_of(request_) == PINNED[request_]


def test_this_installation_is_the_builder_that_the_keys_were_pinned_for():
    fields = {"converter_revision", "compiler_revision", "revisions", "tvm", "nvrtc"}
    pinned = Toolchain.model_validate_json(BUILDER).model_copy(
        update={"compiler_revision": 7, "revisions": {"source": 3, "calibrated": 3, "windows": 2}}
    )
    assert this_toolchain().model_dump(include=fields) == pinned.model_dump(include=fields)


def test_an_upgrade_recompiles_our_libraries_and_keeps_plain_weights(keys_of):
    now = this_toolchain().model_dump(
        include={"compiler_revision", "revisions", "nvrtc_13", "gpus_13"}
    )
    builder = Toolchain.model_validate_json(BUILDER).model_copy(update=now)
    new, old = keys_of("llama3", builder), PINNED["llama3"]
    assert {name for name in new if new[name] != old[name]} == {"build", "libraries"}
    changed = new["libraries"].items() - old["libraries"].items()
    assert dict(changed).keys() == {"x86_64-cpu", "aarch64-cu126-sm87"}
    assert keys_of("sharded", builder) | {"build": ""} == PINNED["sharded"] | {"build": ""}


@pytest.mark.parametrize(
    ("mended", "rebuilt", "remade"),
    [
        ("families.gemma2.REVISION", {"gemma2"}, {"build", "weights", "libraries"}),
        ("families.llama.REVISION", {"llama3", "calibrated"}, {"build", "weights", "libraries"}),
        ("quantization.calibrated.Calibrated.revision", {"calibrated"}, {"build", "weights"}),
        ("backends.native.installation.WINDOWS_REVISION", {"gemma2"}, {"build", "libraries"}),
        ("source.REVISION", set(FOUR), {"build"}),
        ("quantization.plain.Plain.revision", {"gemma2", "llama3"}, {"build", "weights"}),
    ],
)
def test_a_revision_rebuilds_its_own_family_or_method_and_no_other(
    keys_of, monkeypatch, mended, rebuilt, remade
):
    monkeypatch.setattr("modelkiln.source.REVISION", 1)
    monkeypatch.setattr("modelkiln.quantization.Calibrated.revision", 1)
    monkeypatch.setattr("modelkiln.backends.native.installation.WINDOWS_REVISION", 1)
    monkeypatch.setattr(f"modelkiln.{mended}", 100)
    released = Toolchain.model_validate_json(BUILDER)
    builder = released.model_copy(update={"revisions": this_toolchain().revisions})
    assert builder.fingerprint != released.fingerprint
    for request in FOUR:
        changed = {k for k, key in keys_of(request, builder).items() if key != PINNED[request][k]}
        assert changed == (remade if request in rebuilt else set()), request


OPTIONAL_PARTS = {
    "experts": Experts(count=7, chosen=7, renormalized=True),
    "rope": Rope(7, 8, {}),
    "pooling": Pooling(modes=["max"]),
    "tower": design_of("gemma3-q0f16").tower,
}


def variations(value):
    """The field's name and a copy of `value`, for each field at any depth, with that changed."""
    if isinstance(value, tuple | dict):
        places = dict(enumerate(value)) if isinstance(value, tuple) else value
        for place, item in places.items():
            for name, other in variations(item):
                whole = places | {place: other}
                yield name, tuple(whole.values()) if isinstance(value, tuple) else whole
    for field in dataclasses.fields(value) if dataclasses.is_dataclass(value) else ():
        inner = list(variations(getattr(value, field.name)))
        changed = OPTIONAL_PARTS.get(field.name, 7)
        for name, other in inner or [(f"{type(value).__name__}.{field.name}", changed)]:
            changed = copy.copy(value)
            object.__setattr__(changed, field.name, other)
            yield name, changed


@pytest.mark.parametrize("name", ["gemma2", "qwen3_moe", "lfm2", "qwen3_5_text"])
def test_a_librarys_key_holds_every_field_of_a_design_that_a_library_applies(name):
    """A new field fails here until it is in the key, or is named as one that may stay out."""
    design = own_design(NEWEST.get(name) or case(name)["config"], "q4f16_1", {}, None)
    shape, varied = keys.shape_of_design(design, {}), list(variations(design))
    assert {"Rope.theta", "Part.wide", "Mlp.gated", "Limits.context"} < dict(varied).keys()
    unseen = {name for name, other in varied if keys.shape_of_design(other, {}) == shape}
    assert unseen == {
        "Part.fused",
        "Part.adds_exactly",
        *(f"Transformer.{f}" for f in ("default_chunk", "only_ours", "left_out", "unused")),
        *("Design.budget", "Design.bits"),  # the pod adds the bits, once it has the weights
    }


def test_the_bits_enter_a_librarys_key_in_whatever_order_they_come():
    choices = [None, {"embed": 6, "0.up": 4}, {"embed": 4, "0.up": 6}, {"0.up": 6, "embed": 4}]
    none, one, other, again = (keys.with_bits("key", bits) for bits in choices)
    assert "key" == none != one != other == again


def test_a_librarys_key_holds_a_towers_fields_too(monkeypatch):
    design = design_of("idefics3-q0f16")
    monkeypatch.setattr(type(design), "__post_init__", lambda _: None)  # it would refuse a 7
    shape = keys.shape_of_design(design, {})
    unseen = {
        name
        for name, tower in variations(design.tower)
        if keys.shape_of_design(replace(design, tower=tower), {}) == shape
    }
    assert unseen == {
        "Part.fused",
        "Part.adds_exactly",
        *(f"Tower.{f}" for f in ("default_chunk", "only_ours", "left_out", "unused")),
    }
