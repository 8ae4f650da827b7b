from datetime import timedelta

import pytest

from modelkiln.client.verify import verify_store
from modelkiln.errors import InputError, KilnError
from modelkiln.store import builds, gc, promotion
from modelkiln.store.index import read_index
from modelkiln.store.records import now
from support import kiln, kiln_json, open_store
from support.versions import Interrupted, offer, published, served, uploaded

GRACE = timedelta(hours=72)


def collect(store, since, keep=1, dry_run=False):
    """Collect with a grace period that began at `since`."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gc, "now", lambda: since + GRACE)
        return gc.collect(store, keep, GRACE, dry_run=dry_run)


def later():
    return now() + timedelta(minutes=1)


def present(store):
    return {item.key.rpartition("/")[0] + "/" for item in store.scan("models/")}


def test_gc_keeps_the_last_generations_and_what_is_held(store):
    one, two, three = (published(store) for _ in range(3))
    abandoned, held = uploaded(store), uploaded(store)
    builds.commit_build(store, one, None)
    offer(store, held, hold=True)
    everything = present(store)
    assert collect(store, later(), keep=2, dry_run=True).versions.keys() == {
        one.prefix,
        abandoned.prefix,
    }
    assert present(store) == everything
    collect(store, later(), keep=2)
    assert present(store) == {two.prefix, three.prefix, held.prefix}
    assert builds.find_build(store, "model", one.key) is None
    tag = store.read("index.json").tag
    assert (collect(store, later(), keep=2).versions, store.read("index.json").tag) == ({}, tag)
    promotion.rollback(store, "model", None)
    assert served(store) == {"model": two.version}
    with pytest.raises(InputError, match="has no version"):
        promotion.rollback(store, "model", one.version)


def test_gc_keeps_what_was_written_reused_or_current_within_the_grace_period(store):
    dead, reused, was_current = (published(store) for _ in range(3))
    since = now()
    current, building = published(store), uploaded(store)
    builds.lease(store, reused.prefix)
    assert collect(store, since).versions.keys() == {dead.prefix}
    assert present(store) == {entry.prefix for entry in (reused, was_current, current, building)}


def refused(action):
    try:
        action()
    except KilnError:
        return True
    return False


@pytest.mark.parametrize("rival", ["rollback", "reuse"])
@pytest.mark.parametrize("inside", ["gc", "rival"])
def test_gc_and_a_rival_at_every_point_of_each_other_delete_nothing_live(store, rival, inside):
    outcomes = set()
    for at in range(1, 100):
        place = open_store(f"{store.address}/{at}")
        old, new = published(place), published(place)
        again = old.model_copy(update={"planned_from": 2})

        def revive(target, old=old, again=again):
            if rival == "reuse":
                return offer(target, again)
            return refused(lambda: promotion.rollback(target, "model", old.version))

        def sweep(target):
            collect(target, later())

        outer, inner = (sweep, revive) if inside == "gc" else (revive, sweep)
        watched = Interrupted(place, at, lambda inner=inner, place=place: inner(place))
        outer(watched)
        if watched.left > 0:
            break
        assert verify_store(place, read_index(place))[1] == []
        outcomes.add({old.version: "revived", new.version: "refused"}[served(place)["model"]])
    assert "refused" in outcomes
    assert inside == "rival" or "revived" in outcomes


def test_gc_clears_abandoned_multipart_uploads_of_this_store_only(bucket):
    store = open_store(bucket)
    for key in (f"{store.prefix}models/a/1/big", "another/store/file"):
        store.client.create_multipart_upload(Bucket=store.bucket, Key=key)
    assert collect(store, now() - timedelta(hours=1)).unfinished == []
    assert collect(store, later()).unfinished == ["models/a/1/big"]
    assert [
        u["Key"] for u in store.client.list_multipart_uploads(Bucket=store.bucket)["Uploads"]
    ] == ["another/store/file"]


def test_the_command_is_a_dry_run_and_its_grace_outlasts_a_build(folder_store):
    published(folder_store)
    assert kiln_json("gc", "--store", folder_store.address)["deleted"] is False
    assert (
        "a build's deadline of 5 hours"
        in kiln("gc", "--store", folder_store.address, "--grace-hours", 5, expect=2).stderr
    )
