"""Each rule of what is rebuilt, shown by counting the work of real builds."""

import json
import shutil
import subprocess

import pytest

from modelkiln.backends.native import installation
from modelkiln.client.verify import verify_store
from modelkiln.errors import InputError
from modelkiln.manifest import load_manifest
from modelkiln.pipeline import keys
from modelkiln.pipeline.build.stage import run_stage
from modelkiln.pipeline.model import SourceModel
from modelkiln.quantization import plain
from modelkiln.settings import load_settings
from modelkiln.store.index import read_index
from modelkiln.store.status import read_status
from support import CPU, OTHER_CPU, kiln, open_store, task, tool, write_manifest
from support.delivery import deliver, finish, plan, refusal
from support.models import edit_tensors, write_model
from support.versions import served

NAME = "tiny-q4f16_1-MLC"


def work(summary):
    """Why the one build ran, and the steps that made something."""
    (outcome,) = summary.outcomes
    assert outcome.result == "built", outcome.detail
    made = {
        step.name for step in outcome.steps if step.name.startswith(("fetch", "convert", "compile"))
    }
    return outcome.detail.partition(":")[0], made


def fine_tune(folder):
    edit_tensors(folder, lambda tensors: tensors["model.norm.weight"].__imul__(2))


WEIGHTS, LIBRARY = {"fetch", "convert"}, {f"compile {CPU}"}


def test_a_folder_that_changes_during_a_build_fails_it_even_if_it_is_changed_back(
    folder_store, tmp_path, monkeypatch
):
    source = write_model(tmp_path / "source")
    path, weights = write_manifest(tmp_path, task(source)), source / "model.safetensors"
    before, real = weights.read_bytes(), plain.convert

    def convert_another(*arguments):
        fine_tune(source)
        real(*arguments)
        weights.write_bytes(before)

    monkeypatch.setattr(plain, "convert", convert_another)
    (failure,) = deliver(path, folder_store).failures
    assert "changed while it was being read (model.safetensors)" in failure.detail
    assert plan(path, folder_store).decisions[0].job.reuse_weights is False


def test_only_what_changed_is_made_again(store, hub, tmp_path, monkeypatch):
    source = write_model(tmp_path / "source")
    for name in (
        "LICENSE",
        "training_args.bin",
        "modeling_custom.py",
        "pytorch_model.bin",
        "onnx/model.onnx",
        "original/params.json",
    ):
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_text(name)
    first = hub.push("org/tiny", source)

    def run(force=False, **changes):
        return deliver(
            write_manifest(tmp_path, task("HF://org/tiny", **changes)), store, force=force
        )

    assert work(run()) == ("new", WEIGHTS | LIBRARY)
    assert sorted(hub.downloads) == [
        "LICENSE",
        "config.json",
        "model.safetensors",
        "tokenizer.json",
    ]
    entry = read_index(store).models[NAME]
    assert (entry.source.commit, entry.source.license) == (first, "mit")
    assert {"LICENSE", "kiln-build.json", "ndarray-cache.json"} < {
        file.path for file in entry.files
    }

    hub.downloads.clear()
    before = store.read("index.json")
    again = run()
    assert ([o.result for o in again.outcomes], again.index_changed) == (["reused"], False)
    assert (store.read("index.json"), hub.downloads) == (before, [])

    uploads, upload = [], type(store).upload
    monkeypatch.setattr(
        type(store),
        "upload",
        lambda s, path, key: uploads.append(path.name) or upload(s, path, key),
    )
    assert work(run(conv_template="chatml")) == ("template changed", set())
    assert sorted(uploads) == [
        "LICENSE",
        "kiln-build.json",
        "kiln-probe.npz",
        "mlc-chat-config.json",
        "tokenizer.json",
    ]
    assert (run().outcomes[0].result, served(store)) == ("reused", {NAME: entry.version})

    assert work(run(overrides={"q4f16_1": {"context_window_size": 64}})) == (
        "limits changed",
        LIBRARY,
    )
    fine_tune(source)
    hub.push("org/tiny", source)
    assert work(run(overrides={"q4f16_1": {"context_window_size": 64}})) == (
        "source changed",
        WEIGHTS,
    )
    assert run(revision=first).outcomes[0].version == entry.version
    assert verify_store(store, read_index(store))[1] == []


@pytest.mark.xdist_group("rules")
class TestFromOneDelivery:
    @pytest.fixture(scope="class")
    @staticmethod
    def delivered(tmp_path_factory):
        folder = tmp_path_factory.mktemp("delivered")
        assert not deliver(
            write_manifest(folder, task(write_model(folder / "source"))),
            open_store(folder / "store"),
        ).failures
        return folder

    @pytest.fixture
    def run(self, delivered, tmp_path, folder_store):
        shutil.copytree(delivered / "store", folder_store.root)

        def go(*tasks, force=False, prune=False, only=(), **changes):
            tasks = tasks or [task(delivered / "source", **changes)]
            return deliver(
                write_manifest(tmp_path, *tasks), folder_store, force=force, prune=prune, only=only
            )

        return go

    def test_a_new_target_is_only_that_library(self, run, folder_store):
        tool(f"{OTHER_CPU}-linux-gnu-gcc")
        other = f"{OTHER_CPU}-cpu"
        assert work(run(targets=[CPU, other])) == ("targets changed", {f"compile {other}"})
        entry = read_index(folder_store).models[NAME]
        assert [bool(library.not_run) for library in entry.libraries] == [False, True]
        assert [run.target for run in entry.checks.runs] == [CPU]

    def test_where_no_library_can_run_an_unpublished_one_checks_the_weights(
        self, run, folder_store
    ):
        tool(f"{OTHER_CPU}-linux-gnu-gcc")
        assert not run(targets=f"{OTHER_CPU}-cpu").failures
        entry = read_index(folder_store).models[NAME]
        assert [run.target for run in entry.checks.runs] == [CPU]
        assert [file.path for file in entry.files if ".so" in file.path] == [f"{OTHER_CPU}-cpu.so"]

    def test_a_fine_tune_under_another_name_reuses_the_library(self, run, tmp_path):
        fine_tune(write_model(tmp_path / "tuned"))
        assert work(run(task(tmp_path / "tuned", "tuned"))) == ("new", WEIGHTS)

    def test_a_folders_new_content_is_rebuilt(self, run, tmp_path):
        source = write_model(tmp_path / "copy")
        assert work(run(task(source))) == ("source changed", set())
        fine_tune(source)
        assert work(run(task(source))) == ("source changed", WEIGHTS)

    @pytest.mark.parametrize(
        ("part", "made"),
        [("COMPILER_REVISION", LIBRARY), ("CONVERTER_REVISION", WEIGHTS)],
        ids=["compiler", "converter"],
    )
    def test_a_new_toolchain_rebuilds_its_own_part(self, run, monkeypatch, part, made):
        monkeypatch.setattr(installation, part, getattr(installation, part) + 1)
        assert work(run()) == ("toolchain changed", made)

    def test_a_release_that_changes_neither_rebuilds_nothing(self, run, monkeypatch):
        monkeypatch.setattr("modelkiln.backends.choose.__version__", "9.9")
        assert run().outcomes[0].result == "reused"

    def test_force_makes_everything_under_a_new_prefix(self, run, folder_store):
        old = read_index(folder_store)
        assert work(run(force=True)) == ("forced", WEIGHTS | LIBRARY)
        assert served(folder_store)[NAME] != old.models[NAME].version
        assert verify_store(folder_store, old)[1] == []

    def test_lost_and_damaged_files_are_made_again(self, run, folder_store):
        prefix = read_index(folder_store).models[NAME].prefix
        shard = folder_store.root / prefix / "params_shard_0.bin"
        shard.write_bytes(shard.read_bytes()[::-1])
        folder_store.delete([prefix + "tokenizer.json"])
        assert work(run()) == ("its files are no longer whole in the store", WEIGHTS)
        assert verify_store(folder_store, read_index(folder_store))[1] == []

    def test_gen_config_only_keeps_the_published_weights(self, run, tmp_path, folder_store):
        weights = read_index(folder_store).models[NAME].weights
        fine_tune(source := write_model(tmp_path / "moved-on"))
        assert work(run(task(source, gen_config_only=True, conv_template="chatml")))[1] == set()
        assert read_index(folder_store).models[NAME].weights == weights
        assert (
            "has none in q0f16"
            in run(gen_config_only=True, quantization="q0f16").outcomes[0].detail
        )

    def test_a_subset_or_a_failure_leaves_entries_alone_and_only_prune_removes_them(
        self, run, delivered, folder_store, tmp_path
    ):
        before = served(folder_store)
        assert run(task("absent")).failures
        assert not run(task("absent"), task(delivered / "source", "other"), only=["other"]).failures
        assert not run(task(delivered / "source", "other")).index_changed
        assert served(folder_store).items() > before.items()
        new = [task("absent", "absent"), task(delivered / "source", "new")]
        path = write_manifest(tmp_path, task(delivered / "source", "other"), *new)
        dry = deliver(path, folder_store, prune=True, dry_run=True)
        assert [line.partition(":")[0] for line in str(dry).splitlines()] == [
            "models",
            "Would build new-q4f16_1-MLC",
            "Would reuse other-q4f16_1-MLC",
            "Would refuse absent-q4f16_1-MLC",
            "new-q4f16_1-MLC",
            f"Would prune {NAME}.",
        ]
        assert ("this is a dry run" in str(dry), NAME in served(folder_store)) == (True, True)
        assert f"Pruned {NAME}." in str(run(task(delivered / "source", "other"), prune=True))
        assert list(served(folder_store)) == ["other-q4f16_1-MLC"]

    @pytest.mark.usefixtures("run")
    def test_a_name_parts_two_files_of_one_name_and_its_manifest_keeps_its_models(
        self, delivered, tmp_path, folder_store
    ):
        def named(name, *tasks):
            path = write_manifest(tmp_path / name, *tasks)
            path.write_text(json.dumps({"name": name, "tasks": tasks}))
            return path

        before = served(folder_store)
        assert deliver(named("theirs"), folder_store, prune=True).pruned == []
        changed = named("ours", task(delivered / "source", conv_template="gpt2"))
        assert 'nothing changed but its "name"' in refusal(changed, folder_store)
        assert not deliver(named("ours", task(delivered / "source")), folder_store).failures
        assert deliver(write_manifest(tmp_path), folder_store, prune=True).pruned == []
        assert served(folder_store) == before
        listing = kiln("plan", named("ours"), "--prune", "--store", folder_store.address).stdout
        assert f"{NAME}   prune" in listing

    def test_a_task_that_is_edited_or_removed_during_a_run_is_reported_as_it_was_planned(
        self, run, delivered, tmp_path, folder_store
    ):
        path = write_manifest(tmp_path, task(delivered / "source"), task("absent", "absent"))
        planned = plan(path, folder_store)
        write_manifest(tmp_path, task(delivered / "source", conv_template="gpt2"))
        edited, removed = finish(path, folder_store, planned).outcomes
        assert ("edited during the run" in edited.detail, removed.result) == (True, "skipped")
        report = read_status(folder_store, "models").builds[NAME]
        assert report.request != keys.request(load_manifest(path).builds[0])

    @pytest.mark.usefixtures("run")
    def test_another_manifest_is_refused_the_name_at_planning(self, tmp_path, folder_store):
        assert "belongs to the manifest models" in refusal(
            write_manifest(tmp_path, task(), name="theirs"), folder_store
        )


def test_a_build_refuses_what_changed_since_its_plan_and_a_killed_one_is_a_failure(
    tmp_path, folder_store
):
    path = write_manifest(tmp_path, task(write_model(tmp_path / "source")))
    planned = plan(path, folder_store)
    job = planned.decisions[0].job
    (tmp_path / "job.json").write_text(job.model_dump_json())
    other = kiln(
        "build", tmp_path / "job.json", "--reply", tmp_path / "reply", expect=2, KILN_COMPILER="tvm"
    )
    assert "planned for the toolchain" in other.stderr
    assert json.loads((tmp_path / "reply").read_text())["error"] in other.stderr
    fine_tune(tmp_path / "source")
    with pytest.raises(InputError, match="has changed since the plan"):
        run_stage(job, load_settings())
    planned.decisions[0].job = None
    assert "probably killed" in finish(path, folder_store, planned).failures[0].detail


def test_an_unforeseen_error_in_planning_one_model_leaves_the_others_alone(
    tmp_path, folder_store, monkeypatch
):
    def read_or_fail(spec, converter, read=SourceModel.read):
        if spec.model_id == "odd":
            raise KeyError("injected")
        return read(spec, converter)

    monkeypatch.setattr(SourceModel, "read", read_or_fail)
    path = write_manifest(tmp_path, task(model_id="odd"), task())
    odd, tiny = plan(path, folder_store).decisions
    assert (odd.action, tiny.action) == ("refuse", "build")
    assert "KeyError: 'injected'" in odd.why


def test_logits_that_are_not_finite_fail_the_build_once(tmp_path, folder_store):
    source = write_model(tmp_path / "source")
    edit_tensors(source, lambda tensors: tensors["model.layers.0.mlp.up_proj.weight"].fill(60000))
    path = write_manifest(tmp_path, task(source))
    assert "not finite" in deliver(path, folder_store).failures[0].detail
    assert served(folder_store) == {}
    assert "An earlier run stopped this build" in refusal(path, folder_store)


def test_a_folder_fetched_with_the_aws_cli_chats(bucket, tmp_path):
    deliver(write_manifest(tmp_path, task()), open_store(bucket))
    script = """
        prefix=$($AWS s3 cp "$STORE/index.json" - | $JQ -r '.models["tiny-q4f16_1-MLC"].prefix')
        $AWS s3 sync --quiet "$STORE/$prefix" synced
    """
    variables = f"AWS={tool('aws')} JQ={tool('jq')} STORE={bucket};"
    subprocess.run(["bash", "-ec", variables + script], cwd=tmp_path, check=True)
    kiln("verify", tmp_path / "synced")
    assert kiln("chat", tmp_path / "synced", "Hello").stdout.startswith(
        " Lorem ipsum dolor sit amet"
    )
