"""Each release's store opens whole, and the last release's client reads what this one writes.

A store here was written by that release's own code. Never write one again.
"""

import json
import shutil
import subprocess
from datetime import timedelta
from pathlib import Path

import pytest

from modelkiln.client.verify import verify_store
from modelkiln.errors import InputError
from modelkiln.store import fleet, gc, promotion
from modelkiln.store.history import changes
from modelkiln.store.index import INDEX, history_key, read_index
from modelkiln.store.index_records import Author
from modelkiln.store.repair import repair
from modelkiln.store.reports import read_reports
from modelkiln.store.status import read_status
from support import DATA, kiln, kiln_json, open_store
from support.devices import held, roll_out
from support.released import last_release
from support.versions import key_pair, promote, published, served

LOREM = "lorem-q4f16_ft-MLC"


@pytest.fixture
def ab88213(tmp_path):
    return open_store(shutil.copytree(DATA / "stores" / "format-1", tmp_path / "store"))


@pytest.fixture
def a21eb10(tmp_path, monkeypatch):
    """As on the day it was written, when its device had not yet fallen silent."""
    archive = Path(__file__).with_name("a21eb10.tar.gz")
    subprocess.run(["tar", "-xzf", archive, "-C", tmp_path], check=True)
    store = open_store(tmp_path)
    written = max(entry.built_at for entry in read_index(store).entries())
    monkeypatch.setattr(fleet, "now", lambda: written)
    return store


@pytest.mark.parametrize(("release", "listed"), [("ab88213", LOREM), ("a21eb10", "kept")])
def test_a_released_store_opens_whole_and_what_waits_can_be_promoted(request, release, listed):
    store = request.getfixturevalue(release)
    index = read_index(store)
    assert verify_store(store, index)[1] == []
    assert len(list(changes(store, index))) == index.generation
    assert [file.names for file in read_status(store, "models").files] == [[listed]]
    promotion.promote(store, promotion.waiting(index, []))
    waited = {name: entry.version for name, entry in index.held.items()}
    assert waited.items() <= served(store).items()
    assert (read_index(store).held, read_index(store).pinned) == ({}, [])


def test_the_decisions_in_a21eb10s_store_keep_their_meaning(a21eb10):
    index = read_index(a21eb10)
    rolling, back, kept = map(index.state, ("rolling", "back", "kept"))
    assert (str(rolling.rollout), rolling.rollout.entry) == ("5% and 1 canary", rolling.held)
    assert (back.pinned, back.rolled_back, back.role(back.held_version)) == (True, True, "held")
    assert (kept.pinned, kept.rolled_back, len(kept.rejected)) == (True, False, 1)
    assert (index.written_by.by, index.written_by.why) == ("ada", "Frozen.")
    assert [row.states for row in fleet.rows(index, read_reports(a21eb10))] == [["up to date"]]


def test_a_generation_that_ab88213_wrote_has_no_author_and_ends_a_rollout_whose_base_it_replaced(
    a21eb10,
):
    raw = json.loads(a21eb10.read(INDEX).data)
    raw["models"]["rolling"] = raw["held"].pop("rolling")
    raw |= {"generation": raw["generation"] + 1, "write_id": "another"}
    a21eb10.write(INDEX, json.dumps(raw).encode())
    index = read_index(a21eb10)
    assert (index.written_by, index.state("rolling").rollout) == (None, None)


def test_repair_knows_which_release_kept_its_last_generation(ab88213):
    ab88213.delete([INDEX])
    with pytest.raises(InputError, match="kept no copy of its last change"):
        repair(ab88213)


def test_repair_restores_a21eb10s_last_generation(a21eb10):
    before = served(a21eb10)
    a21eb10.delete([INDEX])
    repair(a21eb10)
    assert served(a21eb10) == before


def test_a21eb10s_client_follows_a_signed_store_after_all_that_an_operator_can_do(
    tmp_path, monkeypatch
):
    source = last_release(tmp_path)
    private, public = key_pair(tmp_path, "key")
    with monkeypatch.context() as patch:
        patch.setenv("KILN_SIGNING_KEY", str(private))
        store = open_store(tmp_path / "store")
    published(store), held(store)
    promotion.reject(store, "model", read_index(store).state("model"))
    good, _ = published(store), published(store)
    promotion.rollback(store, "model", None, Author.of("ada", "\u00c7a va \U0001f44d"))
    for key in (INDEX, history_key(2)):
        store.write(key, b"{")
    repair(store)
    roll_out(store, rolling := held(store), canaries=["orin"])
    gc.collect(store, 1, timedelta(minutes=-1), dry_run=False)

    old = {"PYTHONPATH": source, "KILN_STORE": store.address, "KILN_PUBLIC_KEY": public}
    assert kiln_json("pull", "model", "--output", tmp_path / "a", **old)["version"] == good.version
    kiln("sync", "model", "--output", tmp_path / "b", "--no-selftest", KILN_DEVICE="orin", **old)
    assert rolling.version in (tmp_path / "b" / "model" / "current").resolve().name
    promote(store)
    assert [entry["version"] for entry in kiln_json("list", **old)] == [rolling.version]
