"""The mlc-llm path. Tests that use `real` run wherever KILN_MLC_PYTHON is set."""

import json
import struct
import sys

import numpy as np
import pytest

from modelkiln._util import text
from modelkiln.backends import cubin
from modelkiln.backends.mlc import bridge, externals
from modelkiln.backends.mlc import commands as mlc
from modelkiln.backends.mlc.compiler import MlcCompiler
from modelkiln.backends.toolchain import Toolchain
from modelkiln.errors import CheckError, InputError, KilnError
from modelkiln.manifest import load_manifest
from modelkiln.pipeline.pod import REPLY_BYTES
from modelkiln.runtime.probe import relative_error
from modelkiln.runtime.shards import read_shards
from modelkiln.settings import load_settings
from modelkiln.store.index import read_index
from modelkiln.targets import Target, host_cpu
from support import CPU, DATA, DELIVERY, MLC_PYTHON, kiln, reference, task, write_manifest
from support.checkpoints import saved_by_transformers
from support.delivery import deliver, plan, refusal, source_model, this_toolchain
from support.models import converted, edit_json, edit_tensors, write_model
from support.packed import write_awq
from support.shapes import prepare

# What mlc-llm 79d603f0 said of itself, beside CUDA 13.0.
RECORDED = Toolchain.model_validate_json((DATA / "toolchain.json").read_text()).mlc_llm
SM80 = f"{host_cpu()}-cu130-sm80"
# As the real one does, it waits for ever for a loop that has died.
DYING_ENGINE = """
import threading

def MLCEngine(*_, **__):
    threading.Thread(target=lambda: 1 / 0).start()
    threading.Event().wait()
"""


@pytest.fixture
def real(monkeypatch):
    if not MLC_PYTHON:
        pytest.skip("KILN_MLC_PYTHON is not set")
    monkeypatch.setenv("KILN_MLC_PYTHON", MLC_PYTHON)


@pytest.fixture
def stand_in(tmp_path, monkeypatch):
    """Puts a shell script in the place of mlc-llm's interpreter, after a recorded `describe`."""

    def install(script="exit 1", description=RECORDED):
        (tmp_path / "described.json").write_text(description.model_dump_json())
        describe = '[ "$2" = describe ] && exec cp described.json "$3"'
        (tmp_path / "python").write_text(f'#!/bin/sh\ncd "{tmp_path}"\n{describe}\n{script}\n')
        (tmp_path / "python").chmod(0o755)
        monkeypatch.setenv("KILN_MLC_PYTHON", str(tmp_path / "python"))

    return install


@pytest.fixture
def image(stand_in, monkeypatch):
    monkeypatch.delenv("KILN_TARGETS")
    stand_in()


@pytest.mark.parametrize("installation", ["image", "real"])
def test_the_default_targets_plan_all_13_tasks(
    request, installation, hub, tmp_path, folder_store, monkeypatch
):
    request.getfixturevalue(installation)
    monkeypatch.delenv("KILN_TARGETS", raising=False)
    cases = {"Llama-2": "llama2", "gemma": "gemma2", "Phi": "phi3", "Qwen": "qwen2"}
    for spec in load_manifest(DELIVERY).builds:
        name = next(
            (case for start, case in cases.items() if spec.model_id.startswith(start)), "llama3"
        )
        hub.push(spec.model.removeprefix("HF://"), write_model(tmp_path / name, name))
    toolchain = this_toolchain()
    if toolchain.mlc_llm.lacks:
        pytest.skip("this mlc-llm has no FasterTransformer")
    decisions = plan(DELIVERY, folder_store, toolchain).decisions
    assert [decision.action for decision in decisions] == ["build"] * 13
    expected = [(f"{host_cpu()}-cu{toolchain.mlc_llm.cuda}-sm{sm}", "mlc") for sm in (80, 90)]
    assert all(
        [(lib.target, lib.compiler) for lib in d.job.libraries] == expected for d in decisions
    )
    assert len(toolchain.model_dump_json()) < REPLY_BYTES


@pytest.mark.usefixtures("image")
@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"targets": f"{host_cpu()}-cu126-sm87"}, "The mlc compiler here cannot make"),
        ({"targets": f"{host_cpu()}-cu130-sm120", "quantization": "q4f16_ft"}, "sm80 to sm100"),
        ({"targets": f"{host_cpu()}-cu130-sm75", "quantization": "q4f16_ft"}, "sm80 to sm100"),
        (
            {"overrides": {"q4f16_1": {"sliding_window_size": 64}}},
            "cannot honour sliding_window_size for llama",
        ),
        (
            {"quantization": "q4f16_ft", "overrides": {"q4f16_ft": {"tensor_parallel_shards": 2}}},
            "cannot shard q4f16_ft",
        ),
        (
            {"quantization": "fp8_e4m3fn_bf16_block_scale"},
            "has no fp8_e4m3fn_bf16_block_scale for llama",
        ),
        ({"quantization": "q4f16_2", "gpu_memory": "8GB"}, "need modelkiln's own converter"),
        ({"quantization": "q4f16_2", "targets": CPU}, "q4f16_2 needs the mlc compiler"),
    ],
)
def test_what_mlc_llm_would_fail_at_or_drop_is_refused(tmp_path, folder_store, changes, cause):
    assert cause in refusal(write_manifest(tmp_path, task(**changes)), folder_store)


@pytest.mark.usefixtures("image")
def test_a_packed_source_goes_to_mlc_llm_only_to_keep_its_packing(tmp_path, folder_store):
    def conversion(quantization):
        wanted = task(write_awq(tmp_path / "source"), quantization=quantization, targets=SM80)
        (decision,) = plan(write_manifest(tmp_path, wanted), folder_store).decisions
        return decision.job.converter, decision.job.conversions[0].weights.quantized_twice

    assert conversion("q4f16_autoawq") == ("mlc-llm", False)
    assert conversion("q4f16_1") == ("modelkiln", True)


@pytest.mark.usefixtures("image")
@pytest.mark.parametrize("change", [{"version": "0.21"}, {"sources": "f" * 16}, {"options": "O3"}])
def test_each_target_has_its_compiler_and_mlc_llms_build_and_options_are_in_the_keys(
    tmp_path, folder_store, stand_in, monkeypatch, change
):
    path = write_manifest(
        tmp_path,
        task(targets=[SM80, CPU, {"target": f"{host_cpu()}-cu126-sm87", "compiler": "tvm"}]),
    )
    old = plan(path, folder_store).decisions[0].job
    assert [library.compiler for library in old.libraries] == ["mlc", "tvm", "tvm"]
    monkeypatch.setattr(mlc, "OPTIONS", change.get("options", mlc.OPTIONS))
    stand_in(description=RECORDED.model_copy(update=change))
    new = plan(path, folder_store).decisions[0].job
    assert [a.key == b.key for a, b in zip(old.libraries, new.libraries, strict=True)] == [
        False,
        True,
        True,
    ]
    assert (old.key == new.key, old.weights == new.weights) == (False, True)


@pytest.mark.usefixtures("image")
def test_q4f16_ft_is_refused_at_planning_where_the_runtime_could_not_load_it(
    stand_in, tmp_path, folder_store
):
    stand_in(description=RECORDED.model_copy(update={"lacks": externals.FASTER_TRANSFORMER}))
    path = write_manifest(tmp_path, task(quantization=["q4f16_ft", "q4f16_1"], targets=SM80))
    refused, accepted = plan(path, folder_store).decisions
    assert (refused.action, accepted.action) == ("refuse", "build")
    assert "its TVM was built without fastertransformer.gemm_fp16_int" in refused.why


def saved(*names):
    return b"".join(struct.pack("<Q", len(name)) + name.encode() + b"A" for name in names)


def test_a_library_that_calls_what_its_runtime_lacks_is_a_failed_build(
    stand_in, image, tmp_path, folder_store
):
    """The bridge asks a real TVM, which has no CUTLASS."""
    (tmp_path / "library").write_bytes(
        b"\0cutlass.in_a_message\0" + saved("tvm.contrib.sort.argsort", "cutlass.group_gemm", "x.y")
    )
    (tmp_path / "mlc_llm.py").touch()
    stand_in(
        f'[ "$2" = lacking ] && PYTHONPATH={tmp_path} exec {sys.executable} "$@"\n'
        'for last; do :; done; cp library "${last#--output=}"'
    )
    path = write_manifest(tmp_path, task(targets=SM80))
    (failure,) = deliver(path, folder_store).failures
    assert "its TVM was built without cutlass.group_gemm. Use" in failure.detail
    compiler = MlcCompiler(this_toolchain(), load_settings())
    needs = compiler.needs(tmp_path / "library", Target.parse(SM80))
    assert needs[2:] == ["cutlass.group_gemm", "tvm.contrib.sort.argsort"]


@pytest.mark.parametrize(
    ("metadata", "present", "used"),
    [
        ({}, "tir", "tir"),
        ({"sliding_window_size": -1}, "tir flashinfer", "flashinfer"),
        ({"sliding_window_size": 64}, "tir flashinfer", "tir"),
        ({"kv_state_kind": "rnn_state"}, "rnn", "rnn"),
        ({"kv_state_kind": "hybrid"}, "tir rnn", "tir rnn"),
    ],
)
def test_the_check_takes_the_cache_that_the_engine_would(metadata, present, used):
    makers = bridge.state_makers(metadata, lambda name: name.split("_")[1] in present)
    assert [name.split("_")[1] for name in makers] == used.split()


@pytest.mark.parametrize("python", ["/absent/python", sys.executable])
def test_an_absent_mlc_llm_says_how_to_get_it(python):
    assert (
        "https://mlc.ai/wheels" in kiln("plan", DELIVERY, expect=2, KILN_MLC_PYTHON=python).stderr
    )


def test_exit_0_without_the_output_is_a_failure(stand_in, tmp_path):
    stand_in("echo all is well")
    with pytest.raises(CheckError, match=r"(?s)wrote no weight index.*all is well"):
        mlc.convert_weight(load_settings(), tmp_path, ["model.safetensors"], "q4f16_1", tmp_path)
    with pytest.raises(CheckError, match="wrote no mlc-chat-config"):
        mlc.gen_config(load_settings(), tmp_path, "q4f16_1", "LM", {})
    edit_json(
        tmp_path / "ndarray-cache.json", records=[{"dataPath": "params_shard_0.bin", "nbytes": 8}]
    )
    with pytest.raises(CheckError, match="missing or short"):
        mlc.convert_weight(load_settings(), tmp_path, ["model.safetensors"], "q4f16_1", tmp_path)


def test_what_mlc_llm_writes_beside_the_weights_stays_out_of_the_source(stand_in, tmp_path):
    source = write_model(tmp_path / "source")
    before = sorted(source.iterdir())
    stand_in(
        'cd "${5#--source=}" && test -s model.safetensors && touch index.json && echo wrote it'
    )
    with pytest.raises(CheckError, match="wrote it"):
        mlc.convert_weight(load_settings(), source, ["model.safetensors"], "q4f16_1", tmp_path)
    assert sorted(source.iterdir()) == before


@pytest.mark.parametrize(
    ("script", "lasting", "cause"),
    [
        (r"printf 'a \033[1;91mKeyError\033[0m!'; exit 1", True, "a KeyError!"),
        ("echo 'ValueError: the cause'; seq 1000; exit 1", True, "ValueError: the cause"),
        ("kill -9 $$", False, "memory"),
        ("exec sleep 600", False, "did not finish in 1 s"),
    ],
)
def test_a_failed_killed_or_hanging_engine_is_an_error(
    stand_in, tmp_path, monkeypatch, script, lasting, cause
):
    stand_in(script)
    monkeypatch.setenv("KILN_CHECK_TIMEOUT", "1" if "sleep" in script else "60")
    with pytest.raises(KilnError, match=cause) as caught:
        mlc.run_library(load_settings(), "answer", tmp_path, tmp_path / "x.so", Target.parse(CPU))
    assert isinstance(caught.value, InputError) == lasting


def test_a_library_of_mlc_llms_needs_the_interface_that_its_symbols_show(tmp_path):
    compiler, old = MlcCompiler(this_toolchain(), load_settings()), tmp_path / "old.so"
    old.write_bytes(b"\0__tvm_dev_mblob\0__tvm_module_ctx\0")
    assert compiler.needs(old, Target.parse(SM80)) == ["old-abi", "cuda"]
    assert compiler.needs(min(DATA.glob("stores/**/*.so")), Target.parse(CPU)) == ["tvm-ffi"]


def test_an_engine_whose_loop_dies_is_an_error_before_the_deadline(stand_in, tmp_path, monkeypatch):
    monkeypatch.setenv("KILN_CHECK_TIMEOUT", "60")
    (tmp_path / "mlc_llm.py").write_text(DYING_ENGINE)
    stand_in(f'PYTHONPATH={tmp_path} exec {sys.executable} "$@"')
    with pytest.raises(InputError, match=r"(?s)answer exited with 1.*ZeroDivisionError"):
        mlc.run_library(load_settings(), "answer", tmp_path, tmp_path / "x.so", Target.parse(CPU))


def test_an_error_that_tvms_hook_would_hide_is_shown(stand_in, tmp_path):
    (tmp_path / "mlc_llm.py").write_text("import sys; sys.excepthook = lambda *_: None; 1 / 0")
    stand_in(f'PYTHONPATH={tmp_path} exec {sys.executable} "$@"')
    with pytest.raises(InputError, match="ZeroDivisionError"):
        mlc.lacking(load_settings(), ["any"])


def test_overrides_and_the_padding_mask_reach_mlc_llm(stand_in, image, tmp_path, folder_store):
    stand_in('cp "$3" config; echo "$MLC_MULTI_ARCH $*" > command')
    overrides = {"context_window_size": 256, "tensor_parallel_shards": 2}
    (failure,) = deliver(
        write_manifest(tmp_path, task(targets=SM80, overrides={"q4f16_1": overrides})), folder_store
    ).failures
    assert f"left no {host_cpu()} library" in failure.detail
    command, config = (tmp_path / "command").read_text(), text.read_json(tmp_path / "config")
    assert command.startswith("80 ")
    assert "--opt=flashinfer=0;" in command
    assert "--overrides=context_window_size=256;tensor_parallel_shards=2" in command
    assert overrides.items() <= config["model_config"].items()
    assert (config["active_vocab_size"], config["vocab_size"]) == (278, 320)


@pytest.mark.usefixtures("real")
def test_mlc_llm_converts_and_describes_a_family_that_we_lack(tmp_path):
    source = write_model(tmp_path / "source", "llama2")
    converted(source, "q4f16_1", tmp_path / "ours")
    edit_json(source / "config.json", model_type="internlm", bias=False, use_cache=True)
    edit_json(source / "config.json", pad_token_id=0)
    kiln("convert", source, "--quantization", "q4f16_1", "--output", tmp_path / "theirs")
    ours, theirs = (
        {n: t.whole().tobytes() for n, t in read_shards(tmp_path / f).items()}
        for f in ("ours", "theirs")
    )
    assert sorted(ours.values()) == sorted(theirs.values())
    path = write_manifest(
        tmp_path,
        task(
            source,
            conv_template="mistral_default",
            overrides={"q4f16_1": {"prefill_chunk_size": 32}},
        ),
    )
    (folder := tmp_path / "written").mkdir()
    source_model(path).write_config(folder)
    config = json.loads((folder / "mlc-chat-config.json").read_text())
    assert (config["model_type"], config["prefill_chunk_size"], config["active_vocab_size"]) == (
        "internlm",
        32,
        261,
    )
    assert config["conv_template"]["name"] == "mistral_default"


@pytest.mark.usefixtures("real")
@pytest.mark.parametrize("quantization", ["q4f16_1", "q3f16_1", "q0f32"])
def test_rows_of_zeros_and_q0f32_convert_as_in_mlc_llm(tmp_path, quantization):
    source = write_model(tmp_path / "source")
    edit_tensors(source, lambda tensors: tensors["model.embed_tokens.weight"][500:].fill(0))
    converted(source, quantization, tmp_path / "ours")
    mlc.convert_weight(load_settings(), source, ["model.safetensors"], quantization, tmp_path)
    ours, theirs = (
        {n: t.whole().tobytes() for n, t in read_shards(f).items()}
        for f in (tmp_path / "ours", tmp_path)
    )
    assert ours == theirs


@pytest.mark.usefixtures("real")
def test_mlc_llms_library_runs_on_our_weights_and_config(tmp_path):
    source, library = write_model(tmp_path / "source", "qwen2"), tmp_path / "library.so"
    design = converted(source, "q4f16_1", tmp_path)
    kiln(
        "compile",
        source,
        "--quantization",
        "q4f16_1",
        "--target",
        CPU,
        "--output",
        library,
        KILN_COMPILER="mlc",
    )
    assert_logits_of_each_step(load_settings(), source, tmp_path, library, design)


@pytest.mark.usefixtures("real")
@pytest.mark.parametrize("quantization", ["q4f16_1", "q0f16"])
def test_qwen3_5_has_mlc_llms_bytes_and_runs_in_its_library(tmp_path, quantization):
    source, ours = saved_by_transformers(tmp_path / "source", "qwen3_5_text"), tmp_path / "ours"
    edit_json(source / "config.json", full_attention_interval=3)  # which transformers left out
    design = converted(source, quantization, ours)
    try:
        mlc.convert_weight(load_settings(), source, ["model.safetensors"], quantization, tmp_path)
    except InputError as error:
        if "not well-formed" not in str(error):
            raise
        pytest.skip("this mlc-llm's TVM refuses its own RNN state")
    stored = ({n: t.whole().tobytes() for n, t in read_shards(f).items()} for f in (ours, tmp_path))
    assert next(stored) == next(stored)
    options = f"--quantization={quantization}", f"--target={CPU}", f"--output={ours / 'mlc.so'}"
    kiln("compile", source, *options, KILN_COMPILER="mlc")
    assert_logits_of_each_step(load_settings(), source, ours, ours / "mlc.so", design)


def assert_logits_of_each_step(settings, source, folder, library, design):
    asked = {"steps": [[5, 6], [7], [8, 9]], "output": str(folder / "logits.npy")}
    logits = np.load(
        mlc.run_library(settings, "logits", folder, library, Target.parse(CPU), **asked)
    )
    model = reference.dequantized_model(source, folder, design)
    assert relative_error(logits, reference.logits(model, [5, 6, 7, 8, 9])[[1, 2, 4]]) < 0.02


def test_the_bridge_steps_a_library_with_tvm_alone(tmp_path):
    """It needs nothing of mlc-llm but that it is there."""
    design = prepare(tmp_path, "llama3-q4f16_1")
    (tmp_path / "site" / "mlc_llm").mkdir(parents=True)
    python = tmp_path / "python"
    python.write_text(f'#!/bin/sh\nPYTHONPATH="{tmp_path}/site" exec "{sys.executable}" "$@"\n')
    python.chmod(0o755)
    settings = load_settings().model_copy(update={"mlc_python": python})
    assert_logits_of_each_step(settings, tmp_path / "source", tmp_path, tmp_path / "cpu.so", design)


@pytest.mark.usefixtures("real")
def test_mlc_llms_engine_checks_a_build(tmp_path, folder_store):
    (outcome,) = deliver(
        write_manifest(tmp_path, task(targets={"target": CPU, "compiler": "mlc"})), folder_store
    ).outcomes
    assert outcome.result == "built", outcome.detail
    entry = read_index(folder_store).models[outcome.name]
    assert entry.libraries[0].runtime.package == "mlc-llm"
    assert "Lorem ipsum" in entry.checks.runs[0].answer


@pytest.mark.usefixtures("real")
def test_mlc_llm_compiles_gemma_2_in_q4f16_ft_for_cuda(tmp_path):
    found = mlc.describe(load_settings())
    if found.lacks:
        pytest.skip("this mlc-llm has no FasterTransformer")
    target = Target(host_cpu(), found.cuda, 80)
    kiln(
        "compile",
        write_model(tmp_path, "gemma2"),
        "--quantization",
        "q4f16_ft",
        "--target",
        target,
        "--output",
        tmp_path / "x.so",
    )
    assert cubin.machine_code((tmp_path / "x.so").read_bytes()) >= {80}
