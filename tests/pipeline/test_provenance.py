"""What a version records for an audit, and its bill of materials."""

import json
import subprocess

from cyclonedx.schema import SchemaVersion
from cyclonedx.spdx import is_supported_id
from cyclonedx.validation.json import JsonStrictValidator

from modelkiln._util import text
from modelkiln.client import sbom
from modelkiln.manifest.git import commit_of
from modelkiln.reference import texts
from modelkiln.store.index import read_index
from support import CPU, DATA, kiln, open_store, reference, task, tool, write_manifest
from support.adapters import train_lora
from support.cases import lorem_cases, write_cases
from support.delivery import deliver, measuring, plan
from support.models import write_model

NAME = "tiny-q4f16_1-MLC"
SCHEMA = JsonStrictValidator(SchemaVersion.V1_6)


def git(folder, *arguments):
    who = ["-c", "user.name=A", "-c", "user.email=a@example.com", "-c", "commit.gpgsign=false"]
    command = [tool("git"), *who, "-C", folder, *arguments]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()


def committed(path):
    for arguments in (["init"], ["add", path.name], ["commit", "--allow-empty", "--message=Add"]):
        git(path.parent, *arguments)
    return git(path.parent, "rev-parse", "HEAD")


def test_a_manifest_has_a_commit_only_if_that_has_it(tmp_path, monkeypatch):
    path = write_manifest(tmp_path, task())
    assert commit_of(path) is None
    head = committed(path)
    assert (commit_of(path), commit_of(write_manifest(tmp_path, name="new"))) == (head, None)
    assert commit_of(write_manifest(tmp_path, task(thinking=False))) == f"{head}-dirty"
    monkeypatch.setenv("PATH", str(tmp_path))
    assert commit_of(path) is None


def test_the_bom_is_valid_and_has_all_that_went_into_a_version(hub, tmp_path, folder_store):
    train_lora(base := write_model(tmp_path / "base"), adapter := tmp_path / "adapter")
    (adapter / "README.md").write_text("---\nlicense: llama3.2\n---\n")
    hub.push("org/base", base)
    write_cases(tmp_path / "cases.jsonl", [case | {"max_tokens": 2} for case in lorem_cases(2)])
    wanted = task("HF://org/base", adapter="adapter", calibrate=True, cases="cases.jsonl")
    head = committed(path := write_manifest(tmp_path, wanted))
    with measuring(), reference.short_answers():
        assert not deliver(path, folder_store).failures
        committed(path)
        assert plan(path, folder_store).decisions[0].why == "up to date", "a commit builds nothing"
    printed = kiln("show", NAME, "--sbom", "--store", folder_store.address).stdout
    assert SCHEMA.validate_str(printed) is None
    assert SCHEMA.validate_str(printed.replace('"MIT"', '"mit"')) is not None

    bom, (entry,) = json.loads(printed), read_index(folder_store).entries()
    parts, model = (
        {each["bom-ref"]: each for each in bom["components"]},
        bom["metadata"]["component"],
    )
    assert parts["source"]["purl"] == f"pkg:huggingface/org/base@{entry.source.base_commit}"
    assert parts["adapter"]["version"] == entry.source.adapter_commit
    licences = [parts[role]["licenses"][0]["license"] for role in ("source", "adapter")]
    assert licences == [{"id": "MIT"}, {"name": "llama3.2"}]
    assert parts["calibration text"]["hashes"][0]["content"] == texts.calibration(None).sha256
    folder = folder_store.root / entry.prefix
    stored = set(folder.iterdir()) - {folder / entry.weights.basis.path}  # no device gets that
    assert {each["name"]: each["hashes"][0]["content"] for each in model["components"]} == {
        file.name: text.file_sha256(file) for file in stored
    }
    assert {"name": "modelkiln:manifest_commit", "value": head} in model["properties"]
    assert {"modelkiln", "apache-tvm"} < {t["name"] for t in bom["metadata"]["tools"]["components"]}
    metrics = model["modelCard"]["quantitativeAnalysis"]["performanceMetrics"]
    assert {each["slice"] for each in metrics} == {"evaluation text", CPU, "cases"}
    assert "Secret" not in printed


def test_a_version_of_the_first_release_has_a_valid_bom():
    (entry,) = read_index(open_store(DATA / "stores" / "format-1")).models.values()
    assert SCHEMA.validate_str(json.dumps(sbom.bom(entry))) is None


def test_every_licence_that_is_given_as_spdx_is_known_to_cyclonedx():
    assert [name for name in sbom._SPDX if not is_supported_id(name)] == []
