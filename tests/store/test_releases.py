import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import modelkiln
from modelkiln.client.verify import verify_folder, verify_store
from modelkiln.errors import InputError, StoreAccessError
from modelkiln.store import builds, promotion
from modelkiln.store.index import generations, read_index
from modelkiln.store.writer import update
from support import kiln, kiln_json, open_store, wait_for
from support.versions import key_pair, offer, promote, published, served, uploaded


def test_eight_publishers_lose_nothing_while_a_reader_pulls(store, tmp_path):
    published(store, "shared")
    done, pulled = threading.Event(), set()

    def publisher(number):
        own, last = open_store(store.address), None
        for turn in range(8):
            last = published(own, f"m{number}", manifest=f"dag{number}", targets=())
            if number == 0:
                version = published(own, "shared").version
                if turn in (1, 4):  # so that the reader cannot sit the whole race out
                    wait_for(lambda v=version: v in pulled or reading.done(), "the reader")
        return last

    def reader():
        while not done.wait(0.01):
            result = modelkiln.pull("shared", store=store.address, output=tmp_path / "pulled")
            assert verify_folder(result.folder) == (3, [])
            pulled.add(result.version)

    with ThreadPoolExecutor(9) as pool:
        reading = pool.submit(reader)
        try:
            lasts = list(pool.map(publisher, range(8)))
        finally:
            done.set()
        reading.result()
    index = read_index(store)
    assert {entry.name: entry.version for entry in lasts}.items() <= served(store).items()
    history = list(generations(store, index))
    assert [past.generation for past in history] == list(range(73, 0, -1))
    assert len({entry.version for past in history for entry in past.models.values()}) == 73
    assert len(pulled) > 1
    assert verify_store(store, index)[1] == []


def test_two_attempts_at_one_build_agree_on_one_winner(store):
    attempts = [uploaded(store, key="same") for _ in range(6)]
    with ThreadPoolExecutor(6) as pool:
        winners = set(
            pool.map(
                lambda v: builds.commit_build(open_store(store.address), v, None).version, attempts
            )
        )
    assert winners == {builds.find_build(store, "model", "same").version}
    forced = uploaded(store, key="same")
    assert builds.commit_build(store, forced, winners.pop()).version == forced.version


def test_an_older_run_never_replaces_a_newer_version(store):
    slow_and_first = uploaded(store)
    slow_at_the_same_generation = uploaded(store)
    newer = published(store)
    assert [offer(store, slow_and_first), offer(store, slow_at_the_same_generation)] == [
        "superseded"
    ] * 2
    assert served(store) == {"model": newer.version}


def test_a_name_belongs_to_one_manifest(store):
    first = published(store, manifest="ours")
    assert offer(store, uploaded(store, manifest="theirs")) == "foreign"
    assert served(store) == {"model": first.version}


def test_a_version_with_a_missing_file_is_never_named(store):
    entry = uploaded(store)
    store.delete([entry.prefix + "config.json"])
    assert offer(store, entry) == "gone"
    with pytest.raises(StoreAccessError, match="no longer whole"):
        update(store, lambda index: index.models.update(model=entry), "test")
    assert store.find("index.json") is None


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b'{"format_version": 1, "gener', "is damaged"),
        (b"", "is damaged"),
        (b'{"format_version": 1, "generation": 3}', r"is damaged \(models"),
        (b'{"format_version": 2, "anything": 1}', "Upgrade modelkiln"),
    ],
)
def test_a_damaged_or_newer_index_is_never_overwritten(store, content, cause):
    entry = uploaded(store)
    store.write("index.json", content)
    with pytest.raises(StoreAccessError, match=cause):
        offer(store, entry)
    assert store.read("index.json").data == content


def test_keys_from_a_later_release_survive_a_publication(folder_store):
    published(folder_store, "old", later={"kept": True})
    update(folder_store, lambda index: setattr(index, "also", 1), "test")
    published(folder_store, "new")
    raw = json.loads(folder_store.read("index.json").data)
    assert (raw["also"], raw["models"]["old"]["later"]) == (1, {"kept": True})


def test_a_held_version_waits_for_promote(store):
    first, second = published(store), uploaded(store)
    assert offer(store, second, hold=True) == "held"
    tag = store.read("index.json").tag
    assert (offer(store, second, hold=True), store.read("index.json").tag) == ("held", tag)
    assert served(store) == {"model": first.version}
    assert f"has {second.version} on hold" in kiln("list", "--store", store.address).stderr
    kiln("promote", "model", "--store", store.address)
    assert served(store) == {"model": second.version}
    assert (
        "neither held nor rolled back"
        in kiln("promote", "model", "--store", store.address, expect=2).stderr
    )


def test_a_rollback_lasts_through_later_runs_until_it_is_released(store):
    one, two, three = (published(store) for _ in range(3))
    other = published(store, "other")
    kiln("rollback", "model", "--store", store.address)
    assert served(store) == {"model": two.version, "other": other.version}
    assert offer(store, three) == "held"
    promotion.rollback(store, "model", None)
    assert served(store)["model"] == one.version
    with pytest.raises(InputError, match="no earlier version"):
        promotion.rollback(store, "model", None)
    four = uploaded(store)
    assert (offer(store, four), served(store)["model"]) == ("held", one.version)
    promote(store, "model")
    assert served(store)["model"] == four.version
    five = published(store)
    promotion.rollback(store, "model", two.version)
    listed = [
        change["versions"]["model"]
        for change in kiln_json("history", "model", "--store", store.address)
    ]
    assert listed == [entry.version for entry in (two, five, four, one, two, three, two, one)]


def test_the_whole_index_rolls_back_and_returns(store):
    a = published(store, "a")
    later = [published(store, "a"), published(store, "b")]
    kiln("rollback", "--all", "--to", 1, "--store", store.address)
    assert [offer(store, entry) for entry in later] == ["held", "held"]
    assert served(store) == {"a": a.version}
    promoted = kiln("promote", "--all", "--store", store.address)
    assert f"b serves {later[1].version}" in promoted.stdout
    assert served(store) == {entry.name: entry.version for entry in later}
    promotion.rollback(store, None, None)
    assert served(store) == {"a": a.version}


def test_given_a_public_key_pull_refuses_an_unsigned_or_altered_index(store, tmp_path, monkeypatch):
    (private, public), (new_private, new_public) = (
        key_pair(tmp_path, "old"),
        key_pair(tmp_path, "new"),
    )

    def pull(key):
        return modelkiln.pull(
            "model", store=store.address, output=tmp_path / "out", public_key=key
        ).version

    def writer():
        return open_store(store.address)

    entry = published(store)
    with pytest.raises(StoreAccessError, match="is not signed"):
        pull(public)
    monkeypatch.setenv("KILN_SIGNING_KEY", str(private))
    offer(writer(), entry)
    assert pull(public) == entry.version
    with pytest.raises(StoreAccessError, match="signed with another key"):
        pull(new_public)

    signed = store.read("index.json").data
    store.write("index.json", signed.replace(entry.files[0].sha256.encode(), b"0" * 64))
    with pytest.raises(StoreAccessError, match="was altered"):
        pull(public)
    with pytest.raises(StoreAccessError, match="was altered"):
        published(writer(), "next")
    store.write("index.json", signed)

    monkeypatch.delenv("KILN_SIGNING_KEY")
    with pytest.raises(StoreAccessError, match="Set KILN_SIGNING_KEY"):
        published(writer(), "next")
    monkeypatch.setenv("KILN_SIGNING_KEY", str(new_private))
    monkeypatch.setenv("KILN_PUBLIC_KEY", str(public))
    offer(writer(), entry)
    assert pull(new_public) == entry.version
