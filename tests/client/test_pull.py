import json
import shutil
import subprocess
from collections import namedtuple

import pytest

import modelkiln
from modelkiln.client.verify import verify_folder
from modelkiln.errors import InputError, KilnError
from support import CPU, CUDA, KILN, OTHER_CPU, kiln, open_store, servers, wait_for
from support.versions import published
from support.web import SHARD, Web


@pytest.fixture(autouse=True)
def _no_gpu(monkeypatch):
    monkeypatch.setattr("modelkiln.client.choose.find_gpu", lambda: None)


def test_pull_returns_the_folder_and_the_library_for_this_machine(store, tmp_path):
    entry, seen = published(store, targets=(CUDA, CPU, f"{OTHER_CPU}-cpu")), []
    pulled = modelkiln.pull(
        "model", store=store.address, output=tmp_path / "out", progress=lambda *a: seen.append(a)
    )
    assert pulled == modelkiln.Pulled(
        "model", entry.version, tmp_path / "out", (tmp_path / "out" / f"{CPU}.so",)
    )
    assert sorted(p.name for p in pulled.folder.glob("[!.]*")) == sorted(
        ["config.json", SHARD, f"{CPU}.so"]
    )
    assert sum(count for count, _ in seen) == seen[0][1] == 1002 + len(CPU)


def test_an_update_fetches_only_what_changed_and_keeps_the_users_files(folder_store, tmp_path):
    output, old = tmp_path / "my model", published(folder_store)
    with Web(folder_store.root) as web:
        assert (
            f"kiln serve '{output}'"
            in kiln("pull", "model", "--store", web.url, "--output", output).stdout
        )
        (output / "notes").mkdir()
        (output / "notes" / "mine.txt").write_text("mine")
        published(folder_store)
        web.asked.clear()
        modelkiln.pull("model", store=web.url, output=output, weights_only=True)
        assert [name for name, _ in web.asked] == ["index.json", SHARD]
        assert ((output / "notes" / "mine.txt").read_text(), list(output.glob("*.so"))) == (
            "mine",
            [],
        )
        assert (
            modelkiln.pull("model", store=web.url, output=output, version=old.version).version
            == old.version
        )
    assert (output / SHARD).read_bytes() == folder_store.read(old.prefix + SHARD).data


@pytest.mark.parametrize("ranges", [True, False])
def test_a_killed_pull_leaves_no_folder_and_resumes(folder_store, tmp_path, ranges):
    published(folder_store, size=8_000_000)
    output, begun = tmp_path / "out", tmp_path / ".out.partial" / SHARD
    with Web(folder_store.root, ranges) as web:
        web.resume.clear()
        with subprocess.Popen(
            [*KILN, "pull", "model", "--store", web.url, "--output", output]
        ) as process:
            wait_for(
                lambda: begun.exists() and begun.stat().st_size >= 3 * 2**20, "half of the shard"
            )
            process.kill()
        web.resume.set()
        assert not output.exists()
        have = begun.stat().st_size
        modelkiln.pull("model", store=web.url, output=output)
    assert (SHARD, f"bytes={have}-") in web.asked
    assert (verify_folder(output), begun.parent.exists()) == ((3, []), False)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [(lambda d: bytes([d[0] ^ 1]) + d[1:], "SHA-256"), (lambda d: d[:-1], "999 bytes, not 1000")],
    ids=["flipped", "truncated"],
)
def test_a_damaged_object_is_named_and_the_old_folder_stays(store, tmp_path, damage, cause):
    output = tmp_path / "out"
    published(store)
    modelkiln.pull("model", store=store.address, output=output)
    key = published(store).prefix + SHARD
    store.write(key, damage(store.read(key).data))
    with pytest.raises(KilnError, match=f"{SHARD} is damaged.*{cause}"):
        modelkiln.pull("model", store=store.address, output=output)
    assert verify_folder(output) == (3, [])
    assert key in kiln("verify", "--store", store.address, expect=1).stdout
    (output / SHARD).write_bytes(damage((output / SHARD).read_bytes()))
    assert cause in kiln("verify", output, expect=1).stdout


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("path", "../escaped"),
        ("path", "/escaped"),
        ("path", ".."),
        ("path", "a\n"),
        ("prefix", "models/../../"),
        ("name", "../x"),
    ],
)
def test_no_path_in_an_index_leads_out_of_the_folder(folder_store, tmp_path, field, value):
    published(folder_store)
    raw = json.loads(folder_store.read("index.json").data)
    entry = raw["models"]["model"]
    (entry["files"][0] if field == "path" else entry)[field] = value
    folder_store.write("index.json", json.dumps(raw).encode())
    with pytest.raises(InputError, match=f"is damaged.*{field}"):
        modelkiln.pull("model", store=folder_store.address, output=tmp_path / "deep" / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["store"]


def test_a_folder_of_other_files_and_a_small_disk_are_refused_first(
    folder_store, tmp_path, monkeypatch
):
    published(folder_store)
    with pytest.raises(InputError, match="holds other files"):
        modelkiln.pull("model", store=folder_store.address, output=tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: namedtuple("usage", "free")(10))
    with pytest.raises(KilnError, match=r"needs 1\.0 kB of disk, and has 10 B free"):
        modelkiln.pull("model", store=folder_store.address, output=tmp_path / "out")
    assert not list((tmp_path / ".out.partial").iterdir())


def test_a_compat_hash_finds_one_model_and_never_guesses(folder_store, tmp_path):
    for name, compat_hash in {
        "a": "m-2048-1024-q",
        "b": "m-2048-1024-f",
        "c": "m-2048-1024-f",
    }.items():
        published(folder_store, name, compat_hash=compat_hash)
    common = ("--store", folder_store.address, "--output", tmp_path / "out")
    assert "Pulled a " in kiln("pull", "--compat", "m-2048-1024-q", *common).stderr
    assert (
        "Several models have that compat hash: b, c"
        in kiln("pull", "--compat", "m-2048-1024-f", *common, expect=2).stderr
    )


def test_a_public_bucket_needs_no_credentials(bucket, minio, tmp_path, monkeypatch):
    store = open_store(bucket)
    published(store)
    allow = {
        "Effect": "Allow",
        "Principal": "*",
        "Action": "s3:GetObject",
        "Resource": f"arn:aws:s3:::{store.bucket}/*",
    }
    store.client.put_bucket_policy(
        Bucket=store.bucket, Policy=json.dumps({"Version": "2012-10-17", "Statement": [allow]})
    )
    for name in servers.S3_KEYS:
        monkeypatch.delenv(name)
    with pytest.raises(InputError, match="KILN_ANONYMOUS"):
        modelkiln.pull("model", store=bucket, output=tmp_path / "out")
    monkeypatch.setenv("KILN_ANONYMOUS", "true")
    for number, address in enumerate([bucket, bucket.replace("s3:/", minio)]):
        assert verify_folder(
            modelkiln.pull("model", store=address, output=tmp_path / str(number)).folder
        ) == (3, [])
