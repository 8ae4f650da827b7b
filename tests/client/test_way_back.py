"""What takes a device back, what it mends, and whose fault it takes a failure to be."""

import json
import os
import shutil
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import psutil
import pytest

from modelkiln.client.ledger import SIGNED_INDEX
from modelkiln.client.sync.command import run_command
from modelkiln.client.sync.device import Device
from modelkiln.client.sync.state_machine import SyncOptions
from modelkiln.client.verify import require_intact
from modelkiln.errors import CheckError, InputError
from modelkiln.store import promotion
from modelkiln.store.export import export
from modelkiln.store.index import read_index
from modelkiln.store.reports import ModelReport, read_reports
from support import DATA, kiln, open_store, wait_for, with_own_mounts
from support.devices import device, held, roll_out, sync
from support.killing import killed_at
from support.site import Site
from support.versions import key_pair, published
from support.web import SHARD, Web


@pytest.fixture
def site(tmp_path, folder_store):
    return Site(tmp_path, folder_store)


def taken(site, count=1):
    """Versions that the watcher has taken, one after the other."""
    return [published(site.store) and site.watch().version for _ in range(count)]


def die_in(site, command):
    """Sync in a process that this command kills."""
    one = replace(site.watcher, options=replace(site.watcher.options, command=command))
    assert killed_at(0, partial(sync, one, site.store.address))


def canary(site):
    roll_out(site.store, entry := held(site.store), canaries=["orin"])
    return entry


@pytest.mark.parametrize("by_hand", [1, 3])
def test_a_command_that_fails_after_a_sync_by_hand_sends_the_device_back(site, by_hand):
    (good,) = taken(site)
    for _ in range(by_hand):
        bad = site.spoil(published(site.store), "command")
        site.hand.sync(site.store)
    said = site.watch()
    assert (said.result, said.wanted, said.version) == ("failed", bad.version, good)
    assert (site.current, site.serving, "exited with 1" in said.cause) == (good, good, True)


def test_a_first_version_by_hand_whose_command_fails_is_reported_as_failed(site):
    bad = site.spoil(canary(site), "command")
    site.hand.sync(site.store)
    said = site.watch()
    assert (said.result, said.wanted, site.restarts[0]) == ("failed", bad.version, bad.version)


@pytest.mark.parametrize("earlier", [1, 0])
def test_a_recalled_version_is_left_though_the_served_one_was_refused(site, earlier):
    (good,) = taken(site, earlier) or [None]
    site.spoil(published(site.store), "selftest")
    site.watch()
    assert canary(site).version == site.watch().version
    promotion.rollback(site.store, "model", None)
    assert (site.watch().version, site.current, site.serving) == (good, good, good)
    assert not (site.slot / "previous").exists()
    with pytest.raises(InputError, match="no earlier good version"):
        site.hand.go_back()


@pytest.mark.parametrize("decision", ["rollback", "reject", "export"])
def test_a_recalled_first_version_is_left_and_its_server_stopped(site, tmp_path, decision):
    first = canary(site)
    site.watch()
    if decision == "reject":
        promotion.reject(site.store, "model", read_index(site.store).state("model"))
    else:
        promotion.rollback(site.store, "model", None)
    if decision == "export":
        export(site.store, ["model"], tmp_path / "stick")
        site.store = open_store(tmp_path / "stick")
    for _ in range(2):
        assert (site.watch().result, site.current) == ("ok", None)
    assert site.restarts == [first.version, None]


def test_a_recall_reaches_the_server_after_a_killed_sync_and_one_by_hand(site):
    (good,) = taken(site)
    recalled = canary(site)
    die_in(site, f"{site.watcher.options.command}; kill -9 $PPID")
    promotion.rollback(site.store, "model", None)
    site.hand.sync(site.store)
    assert (site.current, site.serving) == (good, recalled.version)
    assert (site.watch().result, site.serving) == ("ok", good)


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_a_killed_syncs_command_ends_with_it_and_a_finished_commands_server_does_not(
    site, tmp_path
):
    published(site.store)
    starting = f"sleep 60 & echo $! > {tmp_path}/pid"
    die_in(site, f"{starting}; kill -9 $PPID; wait")
    pid = int((tmp_path / "pid").read_text())
    wait_for(lambda: not is_alive(pid), "the command's end", 30)

    run_command(starting, {}, 60)
    pid = int((tmp_path / "pid").read_text())
    group = os.getpgid(pid)

    def members():
        alive = [other for other in psutil.pids() if is_alive(other)]
        return [other for other in alive if group_of(other) == group]

    def group_of(other):
        try:
            return os.getpgid(other)
        except ProcessLookupError:
            return None

    wait_for(lambda: len(members()) < 2, "the watchdog's end", 30)
    assert members() == [pid]
    os.kill(pid, signal.SIGKILL)


@pytest.mark.parametrize("content", ["", "{}", "null", '{"good": {"version": "v", "folder": "v"}}'])
def test_a_lost_state_costs_neither_current_nor_previous(site, content):
    old, new = taken(site, 2)
    (site.slot / "state.json").write_text(content)
    assert (site.watcher.sync(site.offline).changed, site.watch().version) == ([], new)
    assert (site.hand.go_back(), site.current) == ({"model": old}, old)


@pytest.mark.parametrize("pattern", ["model/current/*", "**/*"])
@pytest.mark.parametrize("due", [True, False])
def test_emptied_files_are_mended_and_the_server_restarted(site, pattern, due):
    old, new = taken(site, 2)
    if not due:
        site.spoil(published(site.store), "selftest")
    for path in site.root.glob(pattern):
        if path.is_file():
            path.write_bytes(b"")
    assert (site.watcher.sync(site.store).troubles, site.current) == ([], new)
    assert (site.restarts, list(site.root.rglob("*.local"))) == ([old, new, new], [])
    assert (site.hand.go_back(), site.current) == ({"model": old}, old)


def test_damage_that_cannot_be_mended_offline_leads_to_the_previous_version(site):
    old, new = taken(site, 2)
    (site.slot / "current" / SHARD).write_bytes(b"")
    site.watcher.sync(site.offline)
    assert (site.current, site.serving) == (old, old)
    assert (site.watch().result, site.serving) == ("ok", new)


@pytest.mark.parametrize("how", ["copied", "moved"])
def test_a_current_that_is_a_real_folder_becomes_a_link_again(site, how):
    (old,) = taken(site)
    folder = (current := site.slot / "current").resolve()
    current.unlink()
    (shutil.copytree if how == "copied" else shutil.move)(folder, current)
    (current / "mine").touch()
    assert (site.watcher.sync(site.offline).changed, site.current) == ([], old)
    assert (taken(site), len(list(site.slot.rglob("mine"))) > 0) == ([site.current], True)


def test_a_damaged_copy_of_the_index_is_fetched_again_and_lets_in_no_stale_mirror(site, tmp_path):
    taken(site)
    mirror = open_store(shutil.copytree(site.store.root, tmp_path / "mirror"))
    (new,), path = taken(site), site.root / ".kiln" / "index.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"index": "{"}))
    assert "stale mirror" in str(site.watcher.sync(mirror).troubles)
    assert (site.watcher.sync(site.store).troubles, site.current) == ([], new)


@pytest.mark.parametrize("fault", ["killed", "every version fails", "the copy is damaged"])
def test_a_fault_of_the_machine_refuses_no_version(site, fault):
    def selftest(folder):
        if fault == "the copy is damaged" and folder.name.startswith(good):
            return 10.0
        if fault == "the copy is damaged":
            (folder / SHARD).write_bytes(b"")
        raise CheckError("Self-test: The library died of SIGBUS.")

    (good,), new = taken(site), canary(site)
    (site.faults / "machine").touch()
    one = site.watcher if fault == "killed" else device(site.root, selftest=selftest)
    for _ in range(4):
        said = one.sync(site.store).models["model"]
        assert (said.result, said.wanted, said.version) == ("stuck", new.version, good)
    (site.faults / "machine").unlink()
    assert site.watch().version == new.version


def test_a_reports_cause_outlasts_a_long_path_and_a_traceback():
    cause = ModelReport(cause=f"Self-test: {'/a/long/path' * 99}: No space left on device.").cause
    assert (cause[:10], cause[-24:], len(cause)) == ("Self-test:", "No space left on device.", 300)


def test_a_full_disk_does_not_keep_a_device_from_going_back(site, tmp_path):
    old, _ = taken(site, 2)
    script = """
        mkdir disk; mount -t tmpfs -o size=1m none disk; cp -a models disk
        cat /dev/zero > disk/filler || true
        kiln sync model --output disk/models --back
    """
    assert with_own_mounts(script, tmp_path).stdout == f"model is back at {old}.\n"


@pytest.mark.parametrize("stalled", ["index.json", SHARD])
def test_going_back_does_not_wait_for_a_watcher_on_a_dead_link(site, stalled):
    old, _ = taken(site, 2)
    published(site.store)
    reached, alive = threading.Event(), threading.Event()

    def stall(request, reply):
        if request.path.endswith(stalled):
            reached.set()
            alive.wait(300)
        return reply

    with Web(site.store.root) as web, ThreadPoolExecutor() as pool:
        web.fault, watching = stall, pool.submit(sync, site.watcher, web.url)
        try:
            assert reached.wait(60)
            assert pool.submit(site.hand.go_back).result(25) == {"model": old}
            assert (site.current, watching.done()) == (old, False)
        finally:
            alive.set()
        assert watching.result().models["model"].version == site.serving != old


def test_going_back_does_nothing_if_the_trial_that_it_waited_for_has_gone_back(site, caplog):
    _, good = taken(site, 2)
    bad = published(site.store)
    caplog.set_level("INFO", "modelkiln")
    waiting = f"until [ -e {site.faults}/go ]; do sleep 0.05; done"
    one = device(site.root, command=f'{waiting}; [ "$MODEL_VERSION" = {good} ]')
    with ThreadPoolExecutor() as pool:
        try:
            pool.submit(one.sync, site.store)
            wait_for(
                lambda: bad.version in (site.slot / "current").readlink().name, "the trial", 60
            )
            going = pool.submit(site.hand.go_back)
            wait_for(lambda: "Waiting for" in caplog.text, "the wait", 60)
        finally:
            (site.faults / "go").touch()
        with pytest.raises(InputError, match="has just moved"):
            going.result()
    assert site.current == good


def test_a_consumer_is_told_of_a_recall(site, tmp_path):
    recalled, where = canary(site).version, {"KILN_STORE": site.store.address}
    promotion.rollback(site.store, "model", None)
    for words in (["list"], ["pull", "model", "--version", recalled, "--output", tmp_path / "out"]):
        assert f"{recalled} was recalled" in kiln(*words, **where).stderr


def test_going_back_after_a_killed_trial_refuses_the_version_on_trial(site):
    _, good = taken(site, 2)
    new = published(site.store)
    die_in(site, "kill -9 $PPID")
    assert (site.hand.go_back(), site.watch().wanted) == ({"model": good}, new.version)


def test_with_a_key_a_device_neither_passes_nor_returns_to_what_is_not_signed(
    tmp_path, monkeypatch
):
    private, public = key_pair(tmp_path, "key")
    monkeypatch.setenv("KILN_SIGNING_KEY", str(private))
    site = Site(tmp_path, open_store(tmp_path / "store"))
    one, (_, new) = replace(site.watcher, public_key=public), taken(site, 2)
    for link in ("current", "previous"):
        (site.slot / link / SIGNED_INDEX).unlink()
    with pytest.raises(InputError, match="no earlier good version"):
        one.go_back()
    assert "keeps no signed index" in str(one.sync(site.offline).troubles)
    assert not one.sync(site.store).troubles
    assert require_intact(site.slot / "current", public).version == new


def test_what_release_a21eb10_pulled_synced_and_reported_opens_whole(tmp_path):
    """That release wrote the archive, with each model named for what last happened to it."""
    subprocess.run(["tar", "-xzf", DATA / "devices" / "a21eb10.tar.gz", "-C", tmp_path], check=True)
    store, root, key = open_store(tmp_path / "store"), tmp_path / "synced", tmp_path / "key.pub"
    before = read_reports(store).devices["orin"].report.models
    served = {name: entry.version for name, entry in read_index(store).models.items()}
    assert require_intact(tmp_path / "pulled", key).version == served["failed"]

    options = SyncOptions(command=f'echo "$MODEL_NAME" >> {tmp_path}/log')
    one = Device("orin", root, sorted(before), options, key)
    with Web(store.root) as web:
        synced = sync(one, web.url)
    assert (synced.troubles, synced.models["failed"]) == ([], before["failed"])
    assert {name: said.version for name, said in synced.models.items() if name != "failed"} == {
        "by-hand": served["by-hand"],
        "killed": served["killed"],
        "recalled": None,
    }
    assert (tmp_path / "log").read_text().split() == ["by-hand", "killed", "killed", "recalled"]
    assert [name for name, _ in web.asked].count(SHARD) == 0
    assert len(replace(one, names=["by-hand", "failed", "killed"]).go_back()) == 3
