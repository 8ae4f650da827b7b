"""Which libraries a pull takes, for the machine and for the runtime that will serve."""

import os
import sys
import venv
from pathlib import Path

import pytest

import modelkiln
from modelkiln._util.gpu import Gpu
from modelkiln.client import choose
from modelkiln.client.commands import serve_commands
from modelkiln.client.runtimes import NAMED, ServingRuntime, cannot_load, named_runtime
from modelkiln.errors import InputError
from modelkiln.store.records import Runtime
from modelkiln.targets import host_cpu
from support import CPU, CUDA, OTHER_CPU, kiln
from support.versions import made_up, published

ORIN = "aarch64-cu126-sm87"
OURS = ["tvm-ffi", "tirx-vm", "cuda"]


def chosen(monkeypatch, entry, gpu, installed=None):
    monkeypatch.setattr(choose, "find_gpu", lambda: gpu)
    monkeypatch.setattr(choose, "installed_runtime", lambda: installed)
    return [lib.target.partition("-")[2] for lib in choose.choose_libraries(entry, [], None)]


@pytest.mark.parametrize(
    ("gpu", "targets", "expected"),
    [
        (Gpu(86, 126), ["cpu", "cu126-sm80", "cu126-sm90"], ["cu126-sm80", "cpu"]),
        (Gpu(87, 126), ["cu126-sm80", "cu126-sm86", "cu130-sm87", "cu126-sm87"], ["cu126-sm87"]),
        (Gpu(87, 130), ["cu126-sm87", "cu130-sm80", "cu130-sm87"], ["cu130-sm87", "cu126-sm87"]),
        (Gpu(89, 130), ["cu130-sm87", "cu130-sm88", "cu130-sm86"], ["cu130-sm86"]),
        (Gpu(110, 130), ["cu130-sm100", "cu130-sm110", "cu130-sm120"], ["cu130-sm110"]),
        (Gpu(121, 130), ["cu130-sm120", "cu130-sm121"], ["cu130-sm121", "cu130-sm120"]),
        (Gpu(101, 130), ["cu130-sm100"], "it is for an sm100 GPU, and this one is sm101"),
        (Gpu(90, 130), ["cu126-sm80"], "it is for an sm80 GPU, and this one is sm90"),
        (Gpu(80, 118), ["cu126-sm80"], "it needs CUDA 12.6, and the driver has 11.8"),
        (None, ["cu126-sm80"], "it needs an NVIDIA GPU"),
    ],
)
def test_the_library_is_chosen_for_the_machine_or_the_reasons_are_listed(
    monkeypatch, gpu, targets, expected
):
    entry = made_up("m", {}, targets=[f"{OTHER_CPU}-cpu", *(f"{host_cpu()}-{t}" for t in targets)])
    if isinstance(expected, list):
        assert chosen(monkeypatch, entry, gpu) == expected
        return
    with pytest.raises(InputError) as caught:
        chosen(monkeypatch, entry, gpu)
    assert all(
        part in str(caught.value)
        for part in (expected, f"for an {OTHER_CPU} CPU", "--weights-only")
    )


def engine(*offers):
    return ServingRuntime("mlc-llm 0.20.0", frozenset(offers), True, {"mlc-llm": "0.20.0"})


def test_what_a_runtime_offers_decides_and_not_its_version(monkeypatch):
    entry, gpu = made_up("m", {}, targets=[CUDA, CPU]), Gpu(80, 126)
    # The first release recorded no needs, and its CUDA libraries crash on this runtime.
    assert chosen(monkeypatch, entry, gpu, engine(*OURS)) == ["cpu"]
    assert chosen(monkeypatch, entry, gpu, engine(*OURS, "ffi-pointers")) == ["cu126-sm80", "cpu"]
    entry.libraries[0].needs = OURS
    assert chosen(monkeypatch, entry, gpu, engine(*OURS)) == ["cu126-sm80", "cpu"]
    assert chosen(monkeypatch, entry, gpu, engine(*OURS[:2])) == ["cpu"]
    with pytest.raises(InputError, match=r"needs the tvm-ffi interface.* mlc-llm 0\.20\.0"):
        chosen(monkeypatch, entry, gpu, engine("old-abi", "cuda"))
    entry.libraries[0].needs = [*OURS, "a.later.function"]
    assert chosen(monkeypatch, entry, gpu, engine(*OURS)) == ["cpu"]


@pytest.mark.parametrize(
    ("needs", "version", "server", "fits"),
    [
        (["tvm-ffi", "cuda"], "0.20.0", engine(*OURS), True),
        (["tvm-ffi", "cuda"], "0.21.0", engine(*OURS), False),
        (["old-abi", "cuda"], "0.20.0", engine(*OURS), False),
        (["old-abi", "cuda"], "0.20.0", NAMED["jetson-containers"], True),
        (["tvm-ffi", "cuda"], "0.20.0", NAMED["jetson-containers"], False),
        (["tvm-ffi", "cuda"], "0.20.0", NAMED["kiln"], False),
        (["tvm-ffi", "cutlass.gemm"], "0.20.0", engine(*OURS), False),
        (["tvm-ffi", "cutlass.gemm"], "0.20.0", engine(*OURS, "cutlass.gemm"), True),
        (["tvm-ffi", "cutlass.gemm"], "0.20.0", NAMED["mlc"], True),
    ],
)
def test_what_mlc_llm_compiled_needs_that_mlc_llm(monkeypatch, needs, version, server, fits):
    entry = made_up("m", {}, targets=[CUDA])
    made = {
        "compiler": "mlc",
        "needs": needs,
        "runtime": Runtime(package="mlc-llm", version=version),
    }
    entry.libraries[0] = entry.libraries[0].model_copy(update=made)
    if fits:
        assert chosen(monkeypatch, entry, Gpu(80, 126), server) == ["cu126-sm80"]
    else:
        with pytest.raises(InputError, match="it needs"):
            chosen(monkeypatch, entry, Gpu(80, 126), server)


def test_two_builds_of_mlc_llm_with_one_version_are_told_apart(tmp_path):
    def installed(name, code, version_file):
        venv.create(tmp_path / name, symlinks=True)
        (packages,) = (tmp_path / name).glob("lib/*/site-packages")
        files = {
            "mlc_llm/__init__.py": code,
            "mlc_llm/_version.py": version_file,
            "mlc_llm-0.20.0.dist-info/METADATA": "Name: mlc-llm\nVersion: 0.20.0\n",
        }
        for path, content in files.items():
            (packages / path).parent.mkdir(exist_ok=True)
            (packages / path).write_text(content)
        return named_runtime(str(tmp_path / name / "bin" / "python"))

    builder = installed("builder", "one = 1", "cu128")
    runtime = Runtime(package="mlc-llm", version="0.20.0")
    (library,) = made_up("m", {}, targets=[CUDA]).libraries
    made = {"compiler": "mlc", "runtime": runtime, "runtime_sources": builder.sources}
    library = library.model_copy(update=made)
    assert cannot_load(installed("same", "one = 1", "cu130"), library) is None
    other = installed("other", "one = 2", "cu128")
    assert cannot_load(other, library) == (
        f"it needs mlc-llm 0.20.0 ({builder.sources}), and here is mlc-llm 0.20.0 ({other.sources})"
    )


def test_the_commands_point_to_an_mlc_engine_only_where_one_fits():
    entry = made_up("m", {}, targets=[CPU])

    def last(server):
        return list(serve_commands(Path("m"), entry, entry.libraries[0], server).values())[-1]

    assert (
        last(engine(*OURS))
        == f"mlc_llm serve m --mode interactive --model-lib m/{CPU}.so --device cpu"
    )
    assert {last(server) for server in (None, NAMED["kiln"], engine("old-abi"))} == {"kiln serve m"}


def test_for_jetson_containers_a_library_that_its_launcher_would_take_is_left_out(
    folder_store, tmp_path
):
    published(folder_store, targets=(ORIN, CPU))
    pull = ("pull", "model", "--store", folder_store.address, "--output", tmp_path / "out")
    kiln(*pull, "--target", ORIN)
    assert (tmp_path / "out" / f"{ORIN}.so").exists()
    done = kiln(*pull, "--target", ORIN, "--runtime", "jetson-containers")
    assert f"Left out {ORIN}: it needs the tvm-ffi interface" in done.stderr
    assert done.stdout.endswith(f"\nmlc_llm serve {tmp_path / 'out'} --mode interactive\n")
    kiln(*pull, KILN_RUNTIME="jetson-containers")
    assert not list((tmp_path / "out").glob("*.so"))
    assert "Did you mean" in kiln(*pull, "--runtime", "jetson-container", expect=2).stderr


def test_a_runtime_in_another_environment_is_asked_through_its_python(folder_store, tmp_path):
    published(folder_store)
    venv.create(tmp_path / "env", symlinks=True)
    python = tmp_path / "env" / "bin" / "python"
    (packages,) = (tmp_path / "env").glob("lib/*/site-packages")
    for name in ("tvm", "mlc_llm"):  # as they were before tvm-ffi
        (packages / f"{name}.py").touch()
    pulled = modelkiln.pull(
        "model", store=folder_store.root, output=tmp_path / "out", runtime=python
    )
    assert pulled.libraries == ()

    (packages / "tvm_ffi.py").touch()
    (packages / "tvm.py").write_text("raise OSError('libcuda.so.1 is missing')")
    other = python.with_name(f"python{sys.version_info[0]}")
    with pytest.raises(InputError, match=r"Cannot ask .* libcuda\.so\.1 is missing"):
        named_runtime(os.fspath(other))


def test_weights_that_no_stock_mlc_llm_compiles_say_so(folder_store, tmp_path):
    source = {"model": "m", "commit": "0", "license": None, "model_type": "gemma2"}
    published(folder_store, "ft", source=source, quantization="q4f16_ft")
    published(folder_store, "plain", source=source)
    common = ("--store", folder_store.address, "--output", tmp_path / "out", "--weights-only")
    done = kiln("pull", "ft", *common)
    assert ("No stock mlc-llm compiles Gemma 2" in done.stderr, done.stdout) == (True, "")
    done = kiln("pull", "plain", *common)
    assert ("No stock" in done.stderr, "mlc_llm serve" in done.stdout) == (False, True)


def test_no_engine_is_left_to_compile_another_model_from_gemma_3s_weights(folder_store, tmp_path):
    source = {"model": "m", "commit": "0", "license": None, "model_type": "gemma3_text"}
    published(folder_store, source=source)
    done = kiln(
        "pull",
        "model",
        "--store",
        folder_store.address,
        "--output",
        tmp_path / "out",
        "--weights-only",
    )
    assert ("is not this model" in done.stderr, done.stdout) == (True, "")
    with pytest.raises(InputError, match="is not this model"):
        modelkiln.pull(
            "model", store=folder_store.root, output=tmp_path / "out", runtime="jetson-containers"
        )
