"""A method and a backend from outside the package build with no change to the pipeline."""

import json
import shutil
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

from modelkiln.backends.base import Backend, Compiler
from modelkiln.backends.choose import BACKENDS
from modelkiln.backends.native.converter import NativeConverter
from modelkiln.client.verify import verify_store
from modelkiln.errors import InputError
from modelkiln.pipeline.build.stage import run_stage
from modelkiln.pipeline.build_plan import BuildPlan
from modelkiln.quantization import METHODS, Method, Plain
from modelkiln.settings import load_settings
from modelkiln.source import open_source
from modelkiln.store.index import read_index
from modelkiln.store.records import Runtime
from modelkiln.targets import Target
from support import CPU, task, write_manifest
from support.delivery import deliver, plan, refusal
from support.libraries import in_this_process
from support.models import converted, edit_tensors, shard_bytes, write_model

NAME = "tiny-q4f16_1-MLC"


@contextmanager
def rescaled_copy(source, factor):
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(shutil.copytree(source, Path(folder, "source")))
        edit_tensors(copy, lambda tensors: tensors["model.norm.weight"].__imul__(factor))
        yield copy


@dataclass(frozen=True)
class Rescaled(Method):
    """Scales the last norm, and then rounds to the nearest code."""

    factor: int = 1

    name, revision, step, quantizations = "rescaled", 1, "rescale", ("q4f16_1",)

    @classmethod
    def variants(cls, calibration_text):
        return [cls(factor=2)]

    def write(self, source, quantization, folder, settings, finished):
        with rescaled_copy(source.label, self.factor) as copy:
            Plain().write(open_source(str(copy)), quantization, folder, settings, finished)


class ToyConverter(NativeConverter):
    name = "toy"


class ToyCompiler(Compiler):
    """Its library is a list of the model's parameters, and answers every question alike."""

    name, memory, max_kl = "toy", 1, 0

    def targets(self):
        return [Target(self.toolchain.cpu)]

    def claims(self, target):
        return not target.sm

    def _require_tools(self, target):
        assert self.toolchain.other_tools == {"toy": "1.0"}

    def require_model(self, config, quantization, overrides, target):
        if overrides:
            raise InputError("The toy compiler takes no overrides.")

    def identity(self, target):
        return [self.name, self.toolchain.other_tools["toy"]]

    def _compile(self, inputs, target, output):
        output.write_text(json.dumps([param.name for param in inputs.design.transformer.params()]))

    compile = _compile  # its library is no ELF file

    def runtime(self):
        return Runtime(package="toy", version="1.0")

    def needs(self, library, target):
        return ["toy.vm"]

    def obstacle(self, target, gpu, overrides):
        return None

    def run(self, folder, target, trial):
        count = len(json.loads((folder / target.library).read_text()))
        return [f"{count} parameters"] * len(trial.questions), np.ones((len(trial.steps), 8))


@pytest.fixture
def register():
    """Puts an item at the head of a registry, for one test."""
    added = []

    def put_first(registry, item):
        registry.insert(0, item)
        added.append((registry, item))

    yield put_first
    for registry, item in added:
        registry.remove(item)


def test_a_method_from_outside_makes_weights_of_its_own(register, folder_store, tmp_path):
    path = write_manifest(tmp_path, task(source := write_model(tmp_path / "source")))
    deliver(path, folder_store)
    plain = read_index(folder_store).models[NAME]
    register(METHODS, Rescaled)
    job = BuildPlan.load(plan(path, folder_store).decisions[0].job.encode())
    with in_this_process():
        version = run_stage(job, load_settings())
    assert version.weights.key != plain.weights.key
    assert {"rescale", f"reuse {CPU}"} < {step.name for step in version.steps}
    with rescaled_copy(source, 2) as copy:
        converted(copy, "q4f16_1", tmp_path / "expected")
    made = shard_bytes(folder_store.root / version.prefix)
    assert made == shard_bytes(tmp_path / "expected")
    assert made != shard_bytes(folder_store.root / plain.prefix)


def test_a_backend_from_outside_converts_compiles_runs_and_refuses(
    register, folder_store, tmp_path
):
    toy = Backend(ToyConverter, ToyCompiler, lambda _: {"other_tools": {"toy": "1.0"}})
    register(BACKENDS, toy)
    path = write_manifest(tmp_path, task(source := write_model(tmp_path / "source")))
    (outcome,) = deliver(path, folder_store).outcomes
    assert outcome.result == "built", outcome.detail
    index = read_index(folder_store)
    entry = index.models[NAME]
    assert (entry.weights.converter, entry.tools["toy"]) == ("toy 1", "1.0")
    assert [(x.compiler, x.needs) for x in entry.libraries] == [("toy", ["toy.vm"])]
    assert entry.checks.runs[0].answer.endswith(" parameters")
    assert verify_store(folder_store, index)[1] == []
    assert plan(path, folder_store).decisions[0].why == "up to date"
    prompts = [{"prompt": "Hi", "must_contain": "parameters"}]
    asked = write_manifest(tmp_path, task(source, prompts=prompts))
    assert deliver(asked, folder_store).outcomes[0].cases.passed == 1, "in the backend's own engine"
    shorter = task(source, overrides={"q4f16_1": {"context_window_size": 64}})
    assert "takes no overrides" in refusal(write_manifest(tmp_path, shorter), folder_store)
