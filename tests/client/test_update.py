"""Pulling into a folder that has a model already."""

import errno
import itertools
import json
import os
import shutil
from functools import partial
from pathlib import Path

import pytest

import modelkiln
from modelkiln._util import text
from modelkiln.client.ledger import LEDGER, SIGNED_INDEX
from modelkiln.client.verify import RECEIPT, read_receipt, verify_folder
from modelkiln.errors import InputError
from modelkiln.store import promotion
from support import CPU, kiln, kiln_json, open_store, with_own_mounts
from support.killing import killed_at
from support.versions import key_pair, published
from support.web import SHARD

LIBRARY = f"{CPU}.so"


@pytest.fixture
def pull(folder_store, tmp_path, monkeypatch):
    monkeypatch.setenv("KILN_STORE", folder_store.address)
    return partial(modelkiln.pull, "model", output=tmp_path / "out", runtime="kiln")


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def test_whoever_holds_the_folder_sees_the_update_and_its_mode_and_owner_stay(
    folder_store, tmp_path, pull
):
    (folder := tmp_path / "out").mkdir()
    owner = 12345 if os.getuid() == 0 else os.getuid()
    os.chown(folder, owner, -1)
    folder.chmod(0o2750)
    held = os.open(folder, os.O_RDONLY)
    for _ in range(2):
        entry = published(folder_store)
        pull()
        through = Path(f"/proc/self/fd/{held}")
        assert (read_receipt(through).version, verify_folder(through)) == (entry.version, (3, []))
        assert (folder.stat().st_mode & 0o7777, folder.stat().st_uid) == (0o2750, owner)
    os.close(held)


def test_a_volume_inside_the_folder_stays_and_the_folder_may_be_one(folder_store, tmp_path, pull):
    first, second = published(folder_store), published(folder_store)
    script = f"""
        mkdir out volume; echo precious > volume/adapter
        mount -t tmpfs none out
        kiln pull model --output out --version {first.version} >&2
        mkdir out/adapters; mount --bind volume out/adapters
        kiln pull model --output out >&2; kiln verify out >&2
        cat volume/adapter out/adapters/adapter out/{RECEIPT}
    """
    ours, mounted, receipt = with_own_mounts(script, tmp_path).stdout.splitlines()
    assert (ours, mounted, json.loads(receipt)["version"]) == (*["precious"] * 2, second.version)


def test_what_the_user_compiled_or_edited_is_kept_and_named(folder_store, tmp_path, pull):
    published(folder_store)
    folder = pull(weights_only=True).folder
    for kept in (f"{LIBRARY}.local", f"{LIBRARY}.local.2"):
        (folder / LIBRARY).write_text(kept)
        published(folder_store)
        assert f"is kept as {kept}." in kiln("pull", "model", "--output", folder).stderr
        assert ((folder / kept).read_text(), verify_folder(folder)) == (kept, (3, []))
    (folder / LIBRARY).write_text("mine")
    (folder / SHARD).write_text("damaged")
    pull(weights_only=True)
    assert ((folder / LIBRARY).read_text(), list(folder.glob("*.bin.*"))) == ("mine", [])


def test_a_kill_at_any_step_leaves_one_whole_version_and_the_next_pull_nothing_else(
    folder_store, tmp_path, pull
):
    old = published(folder_store)
    folder = pull().folder
    new, update = published(folder_store, system_message="Hi"), partial(pull, weights_only=True)
    (folder / "mine").write_text("mine")
    before, seen = shutil.copytree(folder, tmp_path / "before"), set()
    update()
    expected = names(tmp_path), names(folder)
    for step in itertools.count(1):
        shutil.rmtree(folder)
        shutil.copytree(before, folder)
        if not killed_at(step, update):
            break
        assert verify_folder(folder) == (3, []), step
        seen.add((read_receipt(folder).version, (folder / LIBRARY).exists()))
        update()
        assert (names(tmp_path), names(folder), verify_folder(folder)) == (*expected, (3, []))
        assert not any(path.is_symlink() for path in folder.iterdir())
    assert seen == {(old.version, True), (new.version, False)}


def test_the_old_model_that_an_earlier_release_left_behind_is_removed(folder_store, tmp_path, pull):
    published(folder_store)
    left = shutil.copytree(pull().folder, tmp_path / ".out.partial")
    pull()
    assert not left.exists()


def test_a_file_system_without_links_is_updated_too(folder_store, pull, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EPERM, "no links")

    monkeypatch.setattr(Path, "hardlink_to", refuse)
    monkeypatch.setattr(Path, "symlink_to", refuse)
    for options in ({}, {"weights_only": True}):
        published(folder_store)
        folder = pull(**options).folder
    assert (verify_folder(folder), len(names(folder))) == ((2, []), 4)


def test_a_pull_with_nothing_to_do_says_so_and_reads_no_file(folder_store, pull, monkeypatch):
    published(folder_store)
    assert (first := pull()).changed
    published(folder_store, "other")
    with monkeypatch.context() as patch:
        patch.setattr(text, "file_sha256", None)
        assert (pull(), pull().changed) == (first, False)
    assert "is up to date" in kiln("pull", "model", "--output", first.folder).stderr
    assert kiln_json("pull", "model", "--output", first.folder)["changed"] is False


@pytest.mark.parametrize("by", ["a write", "the disk"])
def test_damage_is_mended_also_where_it_changed_no_date(folder_store, pull, by):
    published(folder_store)
    shard = pull().folder / SHARD
    stat = shard.stat()
    shard.write_bytes(bytes(stat.st_size))
    if by == "the disk":
        os.utime(shard, ns=(stat.st_atime_ns, stat.st_mtime_ns))
        assert "Pull the model again" in kiln("verify", shard.parent, expect=1).stderr
    assert (pull().changed, verify_folder(shard.parent)) == (True, (3, []))


@pytest.mark.parametrize("ledger", [True, False], ids=["today's folder", "an earlier release's"])
def test_a_stale_mirror_takes_a_folder_back_only_if_asked(folder_store, tmp_path, pull, ledger):
    old = published(folder_store)
    mirror = shutil.copytree(folder_store.root, tmp_path / "mirror")
    published(folder_store)
    folder = pull().folder
    if not ledger:
        (folder / LEDGER).unlink()
    with pytest.raises(InputError, match=r"at generation 1, .* has seen 2, .*--allow-older"):
        pull(store=mirror)
    asked = kiln_json("pull", "model", "--store", mirror, "--output", folder, "--allow-older")
    assert asked["version"] == old.version


def test_a_rollback_and_a_store_begun_afresh_are_not_stale(folder_store, tmp_path, pull):
    old, _ = published(folder_store), published(folder_store)
    mirror = shutil.copytree(folder_store.root, tmp_path / "mirror")
    pull()
    promotion.rollback(folder_store, "model", None)
    assert pull().version == old.version
    with pytest.raises(InputError, match="stale mirror"):
        pull(store=mirror)
    fresh = published(other := open_store(tmp_path / "afresh"))
    assert pull(store=other.address).version == fresh.version


def test_a_target_of_a_later_release_is_passed_over_or_fetched_by_name(folder_store, pull):
    published(folder_store, targets=("riscv64-vulkan", CPU))
    assert [path.name for path in pull().libraries] == [LIBRARY]
    folder = pull().folder
    kiln("pull", "model", "--output", folder, "--target", "riscv64-vulkan", "--runtime", "mlc")
    assert [path.name for path in folder.glob("*.so")] == ["riscv64-vulkan.so"]
    published(folder_store, targets=("riscv64-vulkan",))
    with pytest.raises(InputError, match=r"riscv64-vulkan: this release .* does not know"):
        pull()


def test_verify_holds_a_folder_to_the_signature(tmp_path, pull, monkeypatch):
    (private, public), (_, other) = key_pair(tmp_path, "key"), key_pair(tmp_path, "other")
    monkeypatch.setenv("KILN_SIGNING_KEY", str(private))
    first, _ = (published(open_store(None)) for _ in range(2))
    folder = pull(version=first.version, weights_only=True).folder
    shutil.rmtree(tmp_path / "store")

    def said(expect, key=public):
        return kiln("verify", folder, expect=expect, KILN_PUBLIC_KEY=key).stderr

    assert "vouches for the hashes" in said(0)
    assert "was not checked" in said(0, "")
    assert "signed with another key" in said(2, other)
    (folder / SHARD).write_bytes(bytes(1000))
    receipt = read_receipt(folder)
    forged = receipt.files[0].model_copy(update={"sha256": text.file_sha256(folder / SHARD)})
    for files in ([forged, receipt.files[1]], receipt.files[1:]):
        (folder / RECEIPT).write_bytes(receipt.model_copy(update={"files": files}).to_bytes())
        assert "not those that the signed index lists" in said(2)
    (folder / SIGNED_INDEX).unlink()
    assert "no signed index" in said(2)
    assert "no signed index" in kiln("verify", folder, "--public-key", public, expect=2).stderr
