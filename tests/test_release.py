"""What users rely on from one release to the next: stores, docs, and a light install."""

import json
import re
import shutil
import subprocess
import sys
import zipfile

import jsonschema
import pytest

import modelkiln
from modelkiln.client.verify import verify_folder, verify_store
from modelkiln.store import promotion
from modelkiln.store.index import read_index
from support import CPU, DATA, ROOT, kiln, kiln_json, open_store, task, write_manifest
from support.delivery import deliver, finish, plan, this_toolchain
from support.models import edit_json, write_model
from support.released import last_release
from support.versions import promote, published, served

NAME = "lorem-q4f16_ft-MLC"


def validate(instance, schema):
    jsonschema.validate(instance, json.loads((ROOT / "docs" / "schemas" / schema).read_text()))


@pytest.mark.parametrize("kept", sorted((DATA / "stores").iterdir()), ids=lambda path: path.name)
def test_a_store_of_each_released_format_opens_whole_and_takes_changes(kept, tmp_path):
    """Each was written by the release that brought its format. Never write one again."""
    store = open_store(shutil.copytree(kept, tmp_path / "store"))
    index = read_index(store)
    validate(json.loads(store.read("index.json").data), "index.json")
    assert (verify_store(store, index)[1], index.generation, list(index.held)) == ([], 3, [NAME])
    assert (index.models[NAME].conv_template, index.models[NAME].checks.quality.tokens) == (
        "gpt2",
        2040,
    )
    pulled = modelkiln.pull(
        NAME, store=store.address, output=tmp_path / "out", targets=["x86_64-cpu"]
    )
    assert verify_folder(pulled.folder) == (7, [])
    assert verify_folder(store.root / index.models[NAME].prefix) == (6, [])
    promotion.rollback(store, NAME, None)
    published(store, "new")
    assert read_index(store).models[NAME].conv_template == "LM"
    promote(store, NAME)
    assert served(store)[NAME] == index.held[NAME].version


def test_an_upgrade_serves_what_the_last_release_made_and_makes_no_weights(folder_store, tmp_path):
    old = {"PYTHONPATH": last_release(tmp_path), "KILN_STORE": folder_store.address}
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}assistant:"
    edit_json(write_model(tmp_path / "m") / "tokenizer_config.json", chat_template=template)
    path = write_manifest(tmp_path, task(tmp_path / "m", conv_template=None))
    (built,) = kiln_json("run", path, **old)["outcomes"]
    kiln("pull", built["name"], "--output", folder := tmp_path / "pulled", **old)
    assert not (folder / "chat_template.jinja").exists()
    question = "chat", folder, "Hello", "--max-tokens", 8, "--temperature", 0
    answer = kiln(*question, **old).stdout.replace("\ufffd", "")
    assert kiln(*question).stdout.replace("\ufffd", "") == answer
    before = read_index(folder_store).models[built["name"]]

    (upgraded,) = deliver(path, folder_store).outcomes
    assert upgraded.detail.endswith(f"make {CPU}; reuse weights")
    after = read_index(folder_store).models[upgraded.name]
    assert after.weights.key == before.weights.key
    assert after.tools["modelkiln"] == kiln("--version").stdout.strip() == modelkiln.__version__
    assert verify_store(folder_store, read_index(folder_store))[1] == []
    kiln("pull", upgraded.name, "--output", folder, **old)
    assert (folder / "chat_template.jinja").read_text() == template
    assert kiln(*question).stdout.replace("\ufffd", "") == answer


def test_the_last_releases_client_takes_a_version_of_two_builders_with_a_draft_and_its_export(
    bucket, tmp_path
):
    old = {"PYTHONPATH": last_release(tmp_path), "KILN_STORE": bucket}
    assert kiln("--version", **old).stdout.strip() != modelkiln.__version__
    on_edge = {"target": CPU, "builder": "edge"}
    path = write_manifest(tmp_path, task(targets=on_edge, quantization="q0f16", draft="_lorem"))
    store = open_store(bucket)
    (built,) = finish(path, store, plan(path, store, builders={"edge": this_toolchain()})).outcomes
    kiln("pull", built.name, "--output", tmp_path / "out", **old)
    assert (tmp_path / "out" / f"{CPU}.so").exists()
    assert kiln("selftest", tmp_path / "out", **old).stdout
    kiln("verify", "--store", bucket, **old)
    kiln("export", built.name, "--output", tmp_path / "stick", KILN_STORE=bucket)
    assert "All " in kiln("verify", "--store", tmp_path / "stick", **old).stdout


def test_the_generated_docs_are_current_and_the_shipped_manifests_meet_their_schema():
    subprocess.run([sys.executable, ROOT / "scripts" / "reference.py", "--check"], check=True)
    for path in (ROOT / "include" / "manifests").glob("*.json"):
        validate(json.loads(path.read_text()), "manifest.json")
    with pytest.raises(jsonschema.ValidationError):
        validate({"tasks": [{"model_id": "a"}]}, "manifest.json")


def test_the_docs_link_to_files_and_name_settings_that_exist():
    known = set(re.findall(r"KILN_[A-Z0-9_]+", (ROOT / "docs" / "reference.md").read_text()))
    for page in [*ROOT.glob("*.md"), *(ROOT / "docs").glob("*.md")]:
        content = page.read_text()
        assert set(re.findall(r"KILN_[A-Z0-9_]+", content)) <= known, page
        for link in re.findall(r"\]\((?!http)([^)#]+)", content):
            assert (page.parent / link).exists(), (page, link)


def test_the_wheel_has_every_file_of_the_package(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "--target=wheel", f"--directory={tmp_path}"],
        cwd=ROOT,
        check=True,
        capture_output=True,
    )
    files = (path for path in (ROOT / "src").rglob("*") if path.is_file() and path.suffix != ".pyc")
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert {path.relative_to(ROOT / "src").as_posix() for path in files} <= set(
            wheel.namelist()
        )
