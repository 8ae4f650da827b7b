"""One suite for S3 and for a folder."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from modelkiln.errors import CommitConflictError, MissingObjectError


def test_a_commit_succeeds_only_on_the_content_it_expects(store):
    store.commit("index.json", b"one", None)
    with pytest.raises(CommitConflictError):
        store.commit("index.json", b"two", None)
    first = store.read("index.json")
    store.commit("index.json", b"two", first.tag)
    with pytest.raises(CommitConflictError):
        store.commit("index.json", b"three", first.tag)
    assert store.read("index.json").data == b"two"


@pytest.mark.parametrize("size", [0, 3_000_000, 70_000_000], ids=["empty", "shard", "in parts"])
def test_files_go_up_are_copied_and_come_back_from_any_offset(store, tmp_path, size):
    data = os.urandom(size)
    (tmp_path / "file").write_bytes(data)
    store.upload(tmp_path / "file", "models/a/1/file")
    store.copy("models/a/1/file", "models/a/2/file")
    store.delete(["models/a/1/file"])
    assert [(item.key, item.size) for item in store.scan("models/")] == [("models/a/2/file", size)]
    for offset in (0, size // 3, size):
        assert b"".join(store.stream("models/a/2/file", offset)) == data[offset:]
    for use in (store.read, lambda key: list(store.stream(key)), lambda key: store.copy(key, "x")):
        with pytest.raises(MissingObjectError):
            use("models/a/1/file")


def test_listings_of_over_a_thousand_objects_are_whole(store):
    keys = [f"models/a/1/{n:04}" for n in range(1005)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda key: store.write(key, b""), [*keys, "models/a/10/other"]))
    assert sorted(item.key for item in store.scan("models/a/1/")) == keys


def test_an_object_is_read_again_only_if_it_changed(store):
    store.write("index.json", b"")
    first = store.read("index.json")
    assert (first.data, store.read_if_changed("index.json", first.tag)) == (b"", None)
    store.write("index.json", b"two")
    assert store.read_if_changed("index.json", first.tag) == store.read("index.json")
