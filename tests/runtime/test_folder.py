"""Nothing is loaded from a folder before it is verified. No library here could be loaded."""

import os

import pytest

import modelkiln
from modelkiln.client.ledger import SIGNED_INDEX
from modelkiln.errors import InputError
from modelkiln.runtime.folder import check_folder
from support import CPU, kiln, open_store
from support.versions import key_pair, published
from support.web import SHARD


@pytest.fixture
def signed(tmp_path, monkeypatch):
    """A way to pull from a signed store, and the public key."""
    private, public = key_pair(tmp_path, "key")
    monkeypatch.setenv("KILN_SIGNING_KEY", str(private))
    published(store := open_store(tmp_path / "store"))
    where = {"store": store.address, "output": tmp_path / "out", "runtime": "kiln"}
    return lambda **options: modelkiln.pull("model", **where, **options).folder, public


def zero(path):
    """As a failing disk does, which changes neither the size nor the date."""
    stat = path.stat()
    path.write_bytes(bytes(stat.st_size))
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))


@pytest.mark.parametrize("name", [SHARD, f"{CPU}.so", "config.json"])
def test_damage_to_any_file_is_found_and_the_next_pull_mends_it(signed, name):
    pull, key = signed
    zero(pull() / name)
    with pytest.raises(InputError, match=f"{name} has another SHA-256"):
        check_folder(pull(), None, None)
    assert str(check_folder(pull(), None, key).target) == CPU


@pytest.mark.parametrize("command", ["serve", "chat", "selftest"])
def test_each_command_that_loads_a_folder_verifies_it(signed, command):
    pull, key = signed
    zero((folder := pull()) / SHARD)
    words = [command, folder, "--port", 0] if command == "serve" else [command, folder]
    assert f"{SHARD} has another SHA-256" in kiln(*words, expect=2).stderr
    (folder / SIGNED_INDEX).unlink()
    assert "keeps no signed index" in kiln(*words, expect=2, KILN_PUBLIC_KEY=key).stderr


def test_a_library_with_no_published_hash_runs_only_by_name_and_with_no_key(signed):
    pull, key = signed
    ((folder := pull(weights_only=True)) / f"{CPU}.so").touch()
    for wanted, public_key in ((None, None), (CPU, key)):
        with pytest.raises(InputError, match="not one of the version's files"):
            check_folder(folder, wanted, public_key)
    assert str(check_folder(folder, CPU, None).target) == CPU
