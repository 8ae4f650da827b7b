"""Seeded random lives of a device, held to the invariants of sync's state machine."""

import json
import random
import shutil
from contextlib import suppress
from functools import partial
from pathlib import Path

import pytest

from modelkiln.errors import InputError
from modelkiln.store import promotion
from modelkiln.store.index import read_index
from modelkiln.store.writer import update
from support.devices import roll_out, sync
from support.killing import killed_at
from support.site import Site
from support.versions import offer, promote, uploaded

STEPS = 16


class Life(Site):
    """It keeps its own account of what is bad, recalled or excused, apart from the device's."""

    def __init__(self, folder, store, seed):
        super().__init__(folder, store)
        self.random, self.story = random.Random(seed), []
        self.bad, self.left, self.recalled = {}, set(), set()
        self.accepted, self.kills, self.damaged = None, 0, False

    def live(self):
        """Each step is some news, and then one or two syncs."""
        news = [self.build] * 7 + [self.decide] * 4 + [self.is_damaged] * 2
        news += [self.goes_back, self.retries, self.machine_changes]
        syncs = [self.watcher_syncs, self.someone_syncs, self.sync_is_killed] * 2
        syncs.append(self.syncs_offline)
        events = []
        for _ in range(STEPS):
            events.append(self.random.choice(news))
            events += self.random.choices(syncs, k=self.random.randint(1, 2))
        for event in events:
            self.story.append(event.__name__)
            event()
            if not self.damaged:
                assert self.bad.get(self.current) != "selftest"
        (self.faults / "machine").unlink(missing_ok=True)
        self.watcher_syncs()

    def given_out(self):
        index = read_index(self.store)
        entries = [*index.models.values(), *(r.entry for r in index.live_rollouts.values())]
        return {entry.version for entry in entries}

    def build(self):
        entry = uploaded(self.store)
        if check := self.random.choice([None, None, None, "selftest", "command", "command"]):
            self.bad[self.spoil(entry, check).version] = check
        if offer(self.store, entry, hold=self.random.random() < 0.5) == "held":
            try:
                roll_out(self.store, entry, canaries=["orin"])
            except InputError:  # another is rolling out
                promote(self.store)
                self.recalled -= self.given_out()

    def decide(self):
        def stop(index):
            for rollout in index.rollouts.values():
                rollout.stopped = "Others failed."

        before, seen = self.given_out(), read_index(self.store).state("model")
        decisions = {
            "rollback": partial(promotion.rollback, self.store, "model", None),
            "reject": partial(promotion.reject, self.store, "model", seen),
            "promote": partial(promote, self.store),
            "stop": partial(update, self.store, stop, "stop"),
        }
        self.story.append(which := self.random.choice([*decisions, "rollback", "promote"]))
        with suppress(InputError):
            decisions[which]()
        if which in ("rollback", "reject"):
            self.recalled |= before
        self.recalled -= self.given_out()

    def after_a_look(self, one):
        """Sync with the store, and hold the result to what is true of every such sync."""
        before = None if self.damaged else self.current
        synced = one.sync(self.store)
        said, index = synced.models["model"], read_index(self.store)
        if not (self.slot / "state.json").exists() or not index.entries():
            return said
        self.damaged = False
        current, state = self.current, json.loads((self.slot / "state.json").read_text())
        assert said.version == current
        assert current not in self.recalled
        for version, cause in state["refused"].items():
            assert version in {*self.bad, *self.left} or ("3 trials" in cause and self.kills >= 3)
        if before and before not in {*self.bad, *self.recalled, *state["recalled"]} and not current:
            assert self.kills, "only a trial that was cut off may lead back to nothing"
        due = [entry.version for entry in index.state("model").due_to("orin", current)]
        sound = [v for v in due if v not in self.bad and v not in state["refused"]]
        if not (self.faults / "machine").exists():
            assert not synced.troubles
            assert not sound or current in due[: due.index(sound[0]) + 1]
            if due and current != due[0]:
                assert said.result == "failed"
        if said.result == "failed":
            assert said.wanted in {*self.bad, *state["refused"]}
        kept = {path.name.partition("+")[0] for path in self.slot.glob("versions/[!.]*")}
        assert len(kept - set(due)) <= 3
        return said

    def after_the_watcher(self, said):
        assert self.serving == self.current
        if self.current in self.bad:
            assert said.result == "failed"
            assert self.accepted in {None, *self.recalled, *self.left}, "which was a way back"
        else:
            self.accepted = self.current

    def watcher_syncs(self):
        self.after_the_watcher(said := self.after_a_look(self.watcher))
        if self.current not in self.bad and self.random.random() < 0.3:
            restarts = self.restarts
            again = self.watcher.sync(self.store)
            assert (self.restarts, again.changed, again.models["model"]) == (restarts, [], said)

    def someone_syncs(self):
        self.after_a_look(self.hand)

    def syncs_offline(self):
        synced = self.watcher.sync(self.offline)
        assert synced.troubles
        if not self.damaged:
            self.after_the_watcher(synced.models["model"])

    def sync_is_killed(self):
        one, step = self.random.choice([self.watcher, self.hand]), self.random.randint(1, 60)
        self.story.append(f"{'the watcher' if one is self.watcher else 'by hand'} at {step}")
        self.kills += killed_at(step, partial(sync, one, self.store.address))
        self.accepted = self.accepted if self.serving == self.accepted else None

    def goes_back(self):
        if not self.damaged and (leaving := self.current):
            with suppress(InputError):
                assert self.hand.go_back()["model"] == self.current != leaving
                self.left.add(leaving)

    def retries(self):
        self.hand.clear_refusals()

    def machine_changes(self):
        marker = self.faults / "machine"
        marker.unlink() if marker.exists() else marker.touch()

    def is_damaged(self):
        current, state = self.slot / "current", self.slot / "state.json"
        if self.damaged or not current.exists():
            return
        self.story.append(how := self.random.choice(["state", "files", "index", "copy", "link"]))
        self.damaged = how in ("files", "copy", "link")
        if how == "state":
            self.watcher_syncs()  # so that the links, which it is made from, are those at rest
            links = [(self.slot / link).resolve() for link in ("current", "previous")]
            state.write_text(self.random.choice(["", "{}"]))
            self.hand.sync(self.offline)
            assert links == [(self.slot / link).resolve() for link in ("current", "previous")]
            self.accepted = None
        elif how == "files":
            for path in filter(Path.is_file, current.iterdir()):
                path.write_bytes(b"")
        elif how == "index":
            (self.root / ".kiln" / "index.json").write_text("{}")
        else:
            folder = current.resolve()
            current.unlink()
            if how == "copy":
                shutil.copytree(folder, current)


@pytest.mark.parametrize("seed", range(14))
def test_any_sequence_of_syncs_kills_failures_and_decisions_keeps_the_invariants(
    folder_store, tmp_path, seed
):
    life = Life(tmp_path, folder_store, seed)
    try:
        life.live()
    finally:
        print(*life.story, sep="\n")
