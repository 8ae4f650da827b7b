"""`kiln check` fails on a refusal only where `plan` does refuse."""

import pytest

from modelkiln.backends.native.refusals import GPUS_BY_CUDA
from modelkiln.backends.toolchain import Toolchain
from modelkiln.manifest import load_manifest
from modelkiln.pipeline.plan.offline import refusals
from modelkiln.settings import load_settings
from modelkiln.targets import host_cpu
from support import CPU, CUDA, DATA, OTHER_CPU, ROOT, kiln, kiln_json, task, write_manifest
from support.delivery import plan, refusal, this_toolchain
from support.models import edit_json, write_model

MLC = {"target": CUDA, "compiler": "mlc"}
SHARDED = {"overrides": {"q4f16_1": {"tensor_parallel_shards": 2}}}


def foreseen(path):
    return " ".join(refusals(load_manifest(path).builds[0], load_settings()))


@pytest.mark.parametrize(
    ("keys", "config", "cause"),
    [
        ({"quantization": "q4f16_2"}, {}, "q4f16_mix. The format q4f16_2 needs mlc-llm"),
        ({}, {"model_type": "olmo"}, "xlm-roberta. The model_type 'olmo' needs mlc-llm"),
        ({}, {"model_type": "qwen4"}, "'qwen4', which neither modelkiln nor mlc-llm builds. Use a"),
        ({"targets": MLC}, {}, f"The mlc compiler, for {CUDA}, needs mlc-llm"),
        (SHARDED, {}, "cannot honour tensor_parallel_shards"),
        ({"targets": {"target": CPU, "builder": "orin"}}, {}, "has no builder 'orin'"),
        *(
            ({"targets": f"{host_cpu()}-{gpu}"}, {}, f"make {host_cpu()}-{gpu}")
            for gpu in ("cu126-sm78", "cu126-sm60", "cu126-sm100", "cu128-sm80", "cu130-sm70")
        ),
        ({"calibration_text": "absent.txt"}, {}, "Cannot read the calibration"),
        ({"model": "absent"}, {}, "Check the path"),
        ({"adapter": "absent"}, {}, "Check the path"),
        ({"evaluation_text": "absent.txt"}, {}, "Cannot read the evaluation text"),
        ({"calibrate": True, "calibration_text": "absent.txt"}, {}, "Cannot read the calibration"),
        ({"overrides": {"q4f16_1": {"prefill_chunk_size": 10**6}}}, {}, "more than the context"),
        ({}, {"rope_scaling": {"rope_type": "spiral", "factor": 2}}, "spiral"),
        (
            {
                "model": "_lorem",
                "overrides": {"q4f16_1": {"prefill_chunk_size": 64, "context_window_size": 32}},
            },
            {},
            "64 is more than the context of 32",
        ),
    ],
)
def test_both_name_the_same_cause(tmp_path, folder_store, monkeypatch, keys, config, cause):
    monkeypatch.setenv("KILN_QUALITY", "true")
    monkeypatch.setenv("KILN_CALIBRATION", "auto")
    source = write_model(tmp_path / "source", "llama2")
    edit_json(source / "config.json", **config)
    path = write_manifest(tmp_path, task(**{"model": source, "targets": CPU} | keys))
    assert cause in foreseen(path)
    assert cause in refusal(path, folder_store)


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"quantization": "q4f16_2", "targets": MLC}, None),
        ({"targets": CUDA} | SHARDED, None),
        ({"targets": CPU} | SHARDED, "cannot honour tensor_parallel_shards"),
        ({"quantization": "q4f16_2", "targets": CPU}, "q4f16_2"),
        ({"quantization": "q4f16_2", "targets": MLC, "gpu_memory": "8GB"}, "gpu_memory need"),
        ({"quantization": "q4f16_ft", "targets": MLC | {"target": CPU}}, "from sm80 to sm100"),
    ],
)
def test_with_mlc_llm_they_agree_too(tmp_path, folder_store, monkeypatch, keys, cause):
    found = Toolchain.model_validate_json((DATA / "toolchain.json").read_text()).mlc_llm
    tools = this_toolchain().model_copy(update={"mlc_llm": found.model_copy(update={"cuda": 126})})
    monkeypatch.setenv("KILN_MLC_PYTHON", "/nowhere/python")
    path = write_manifest(tmp_path, task(write_model(tmp_path / "source", "llama2"), **keys))
    (decision,) = plan(path, folder_store, tools).decisions
    if cause:
        assert decision.action == "refuse"
        assert cause in foreseen(path)
        assert cause in decision.why
    else:
        assert (decision.action, foreseen(path)) == ("build", ""), decision.why


def test_an_image_may_have_mlc_llm(tmp_path, monkeypatch):
    path = write_manifest(tmp_path, task(quantization="q4f16_2", targets=CUDA))
    assert "needs mlc-llm" in foreseen(path)
    monkeypatch.setenv("KILN_WORKER_IMAGE", "builder")
    assert foreseen(path) == ""


def test_no_image_has_a_gpu_that_does_not_exist(tmp_path, monkeypatch):
    monkeypatch.setenv("KILN_WORKER_IMAGE", "builder")
    assert "has no sm78" in foreseen(write_manifest(tmp_path, task(targets="x86_64-cu126-sm78")))
    assert foreseen(write_manifest(tmp_path, task(targets="x86_64-cu128-sm70"))) == ""


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"quality": {"max_kl": 1}}, "cannot be measured"),
        ({"targets": f"{OTHER_CPU}-cpu"}, "cannot run"),
    ],
)
def test_what_the_settings_forbid_is_foreseen(tmp_path, folder_store, monkeypatch, keys, cause):
    monkeypatch.setenv("KILN_REQUIRE_RUN", "true")
    path = write_manifest(tmp_path, task(**keys))
    both = this_toolchain().model_copy(update={"linkers": ["x86_64", "aarch64"]})
    assert cause in foreseen(path)
    assert cause in refusal(path, folder_store, both)


def test_the_gpus_that_it_knows_are_those_of_the_installed_compilers():
    tools = this_toolchain()
    assert {126: tuple(tools.gpus), 130: tuple(tools.gpus_13)} == GPUS_BY_CUDA


def test_a_certain_refusal_fails_the_check(tmp_path):
    path = write_manifest(tmp_path, task(quantization="q4f16_2"))
    (cause,) = kiln_json("check", path, expect=2)[0]["refusals"]
    said = kiln("check", path, expect=2).stderr
    assert ("needs mlc-llm" in cause, cause in said, "is valid" in said) == (True, True, False)


@pytest.mark.parametrize("path", sorted(ROOT.glob("include/manifests/*")), ids=lambda p: p.stem)
def test_the_shipped_manifests_give_no_warning(path):
    assert not any(build["warnings"] for build in kiln_json("check", path))
