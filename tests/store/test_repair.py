"""An index or a history that was lost, damaged or altered: nothing builds on it, and it mends."""

import json
from datetime import timedelta

import pytest

from modelkiln.errors import InputError, StoreAccessError, StoreError
from modelkiln.store import gc, promotion
from modelkiln.store.index import INDEX, generations, history_key, kept_generations, read_index
from modelkiln.store.repair import repair
from modelkiln.store.writer import INTENT
from support import kiln, open_store
from support.versions import key_pair, offer, published, served, uploaded


def sweep(store, keep=1):
    return gc.collect(store, keep, timedelta(minutes=-1), dry_run=False)


def contents(store):
    return {
        item.key: item.size for folder in ("models/", "history/") for item in store.scan(folder)
    }


def alter(store, key, **changes):
    """It then names another hash, and has no signature."""
    raw = json.loads(store.read(key).data)
    raw["models"]["model"]["files"][0]["sha256"] = "0" * 64
    store.write(key, json.dumps(raw | {"signature": None} | changes).encode())


@pytest.fixture
def sign(store, tmp_path, monkeypatch):
    def begin():
        private, begin.public = key_pair(tmp_path, "key")
        monkeypatch.setenv("KILN_SIGNING_KEY", str(private))
        return open_store(store.address)

    with monkeypatch.context() as monkeypatch:
        yield begin


HARMS = {
    "no index.json": lambda store: store.delete([INDEX]),
    "is damaged": lambda store: store.write(INDEX, store.read(INDEX).data[:100]),
    "an older copy": lambda store: store.write(INDEX, store.read(history_key(1)).data),
}


@pytest.mark.parametrize("harm", HARMS)
def test_a_harmed_index_stops_every_writer_and_repair_keeps_the_last_change(store, harm):
    one, two, later = published(store), published(store), uploaded(store)
    promotion.rollback(store, "model", None)
    HARMS[harm](store)
    before = contents(store)
    for write in (lambda: sweep(store), lambda: offer(store, later)):
        with pytest.raises(StoreAccessError, match=f"{harm}.*`kiln repair`"):
            write()
    assert contents(store) == before
    assert "from generation 3 (roll back" in kiln("repair", "--store", store.address).stdout
    index = read_index(store)
    assert (served(store), index.pinned) == ({"model": one.version}, ["model"])
    assert (index.generation, index.held["model"].version) == (4, two.version)
    assert "are sound" in kiln("repair", "--store", store.address).stdout


def test_gc_deletes_nothing_where_the_history_is_gone_with_the_index(store):
    published(store)
    store.delete([INDEX, history_key(1)])
    before = contents(store)
    with pytest.raises(StoreAccessError, match="Nothing was deleted"):
        sweep(store)
    assert contents(store) == before
    with pytest.raises(InputError, match="run the manifests"):
        repair(store)


def test_repair_gives_up_a_change_only_when_told_to(store):
    one, _ = published(store), published(store)
    with pytest.raises(InputError, match="is sound"):
        repair(store, to=1)
    for key in (INDEX, history_key(2)):
        store.write(key, b"{")
    assert "`kiln repair --to 1`" in kiln("repair", "--store", store.address, expect=2).stderr
    said = kiln("repair", "--to", 1, "--store", store.address).stdout
    assert ("Gave up generation 2" in said, "history: generation 2" in said) == (True, True)
    assert served(store) == {"model": one.version}


@pytest.mark.parametrize("evidence", ["intent", "index", "first release"])
def test_repair_never_undoes_a_decision_that_the_history_lacks_unless_told_to(
    folder_store, evidence
):
    store = folder_store
    _, bad = published(store), published(store)
    promotion.rollback(store, "model", None)
    cut = store.read(INDEX).data[:100]
    store.delete([INDEX, history_key(3)] + ([] if evidence == "intent" else [INTENT]))
    if evidence == "index":
        store.write(INDEX, cut)
    elif evidence == "first release":
        raw = json.loads(store.read(history_key(2)).data)
        del raw["author"]
        store.write(history_key(2), json.dumps(raw).encode())
    before = contents(store), store.find(INDEX)
    with pytest.raises(InputError, match="`kiln repair --to 2`"):
        repair(store)
    assert (contents(store), store.find(INDEX)) == before
    given_up = {"intent": {3: "roll back model to generation 1"}, "index": {3: "unknown"}}
    assert repair(store, to=2).given_up == given_up.get(evidence, {})
    store.delete([INDEX])
    repair(store)
    assert served(store) == {"model": bad.version}


def test_repair_restores_no_missing_version_and_overwrites_no_newer_format(store):
    entry = published(store)
    store.write(INDEX, b'{"format_version": 2}')
    with pytest.raises(StoreAccessError, match="Upgrade modelkiln"):
        repair(store)
    store.delete([INDEX, entry.prefix + "config.json"])
    with pytest.raises(StoreAccessError, match="no longer whole"):
        repair(store)


@pytest.mark.parametrize("harm", ["cut", "copied", "deleted"])
def test_a_harmed_generation_costs_only_itself(store, harm):
    one, _, three, four = (published(store) for _ in range(4))
    if harm == "deleted":
        store.delete([history_key(2)])
    else:
        store.write(history_key(2), b"{" if harm == "cut" else store.read(history_key(4)).data)
        assert "`kiln repair`" in kiln("history", "--store", store.address, expect=2).stderr
    with pytest.raises(StoreAccessError, match="`kiln repair`"):
        sweep(store, keep=10)
    assert repair(store).lost == [2]
    assert [past.generation for past in generations(store, read_index(store))] == [4, 3, 1]
    assert served(store) == {"model": four.version}
    assert not {one.prefix, three.prefix} & sweep(store, keep=10).versions.keys()
    with pytest.raises(InputError, match="no version or generation '2'"):
        promotion.rollback(store, "model", "2")
    promotion.rollback(store, "model", one.version)
    assert served(store) == {"model": one.version}


def test_a_store_that_an_earlier_release_began_afresh_under_its_old_history_goes_on(store):
    for _ in range(4):
        published(store)
    old = {number: store.read(history_key(number)).data for number in range(1, 5)}
    store.delete([INDEX, *map(history_key, old)])
    published(store)
    for number, data in old.items():
        store.write(history_key(number), data)
    entry = published(store)
    store.delete([INDEX])
    with pytest.raises(InputError, match="4 is the highest in history/, and 2 was written later"):
        repair(store)
    repair(store, to=2)
    assert served(store) == {"model": entry.version}


def test_a_generation_that_was_not_kept_is_kept_by_the_next_run(folder_store, monkeypatch):
    entry, write = uploaded(folder_store), folder_store.write

    def fail_in_history(key, data):
        if key.startswith("history/"):
            raise StoreError("injected")
        write(key, data)

    with monkeypatch.context() as patch:
        patch.setattr(folder_store, "write", fail_in_history)
        assert offer(folder_store, entry) == "published"
    assert kept_generations(folder_store) == []
    offer(folder_store, entry)
    assert folder_store.read(history_key(1)) == folder_store.read(INDEX)


@pytest.mark.parametrize("generation", [3, 99])
def test_a_store_that_was_signed_stays_so(store, sign, generation):
    published(store)
    signer = sign()
    published(signer)
    entry, later = published(signer), uploaded(store)
    alter(store, INDEX, generation=generation, before_signing=None)
    for writer in (store, signer):
        with pytest.raises(StoreAccessError, match="lost its signature"):
            offer(writer, later)
    with pytest.raises(StoreAccessError, match="Set KILN_SIGNING_KEY"):
        repair(store)
    repair(signer)
    assert read_index(store, sign.public).models["model"] == entry


def test_altering_the_last_generations_too_gets_nothing_signed(store, sign):
    signer = sign()
    *_, later = (published(signer) for _ in range(4))
    for key in (INDEX, history_key(4), history_key(3)):
        alter(store, key)
    with pytest.raises(StoreAccessError, match="lost its signature"):
        offer(signer, later)
    with pytest.raises(InputError, match="--to 2"):
        repair(signer)


def test_a_rollback_signs_what_came_before_the_key_and_nothing_that_was_altered(store, sign):
    one, _ = published(store), published(store)
    signer = sign()
    published(signer), published(signer)
    for generation in (2, 3):
        alter(store, history_key(generation))
        with pytest.raises(StoreAccessError, match="was altered"):
            promotion.rollback(signer, "model", str(generation))
    promotion.rollback(signer, "model", "1")
    assert read_index(store, sign.public).models["model"] == one
