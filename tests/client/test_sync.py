"""One device. Its self-test is a stand-in here, and the real one in tests/runtime."""

import itertools
import json
import os
import shutil
import signal
import subprocess
from functools import partial
from pathlib import Path

import pytest

from modelkiln._util import text
from modelkiln._util.gpu import Gpu
from modelkiln.client.sync import reporting
from modelkiln.client.sync.watch import LONGEST_PAUSE, watch
from modelkiln.client.verify import read_receipt
from modelkiln.errors import CheckError, StoreError
from modelkiln.store import promotion
from modelkiln.store.records import now
from modelkiln.store.reports import HEARTBEAT, read_reports
from support import CPU, CUDA, KILN, kiln, kiln_json, open_store, wait_for, with_own_mounts
from support.devices import device, held, roll_out, running, sync
from support.killing import killed_at
from support.versions import key_pair, promote, published
from support.web import SHARD, Web


@pytest.fixture
def root(tmp_path, folder_store, monkeypatch):
    monkeypatch.setenv("KILN_STORE", folder_store.address)
    return tmp_path / "my models"


def command(root, refusing="none"):
    """It notes what it is told, and fails for one version."""
    noting = f'echo "$MODEL_NAME $MODEL_VERSION $(readlink "$MODEL_DIR")" >> "{root}.log"'
    return f'{noting}; [ "$MODEL_VERSION" != {refusing} ]'


def told(root):
    lines = [line.split() for line in Path(f"{root}.log").read_text().splitlines()]
    assert all(name == "model" and version in link for name, version, link in lines)
    return [version for _, version, _ in lines]


def kept(root):
    return sorted(read_receipt(path).version for path in root.glob("model/versions/[!.]*"))


def cli(root, *words, **options):
    return kiln("sync", "model", "--output", root, "--no-selftest", *words, **options)


def test_current_follows_the_store_and_shares_files_with_the_one_version_before(folder_store, root):
    one, versions = device(root, command=command(root)), []
    for _ in range(3):
        versions.append(published(folder_store).version)
        assert (one.sync(folder_store).changed, running(one)) == (["model"], versions[-1])
    assert (one.sync(folder_store).changed, told(root)) == ([], versions)
    assert kept(root) == sorted(versions[1:])
    current, previous = root / "model" / "current", root / "model" / "previous"
    assert (current / f"{CPU}.so").samefile(previous / f"{CPU}.so")
    assert not current.readlink().is_absolute()


def test_with_nothing_new_it_is_one_conditional_request_and_no_file_is_read_or_written(
    folder_store, root, monkeypatch
):
    def dates():
        return {path: path.lstat().st_mtime_ns for path in root.parent.rglob("*")}

    one = device(root)
    with Web(folder_store.root) as web:
        for _ in range(2):
            published(folder_store)
            one.sync(open_store(web.url), folder_store)
        before, web.statuses = dates(), []
        monkeypatch.setattr(text, "file_sha256", None)
        assert not one.sync(open_store(web.url), folder_store).troubles
        assert (web.statuses, dates()) == ([304], before)


def test_a_rollback_fetches_and_tests_nothing_and_back_needs_no_store(folder_store, root, tmp_path):
    tested = []
    one, old = device(root, selftest=tested.append), published(folder_store)
    one.sync(folder_store)
    new = published(folder_store)
    one.sync(folder_store)
    promotion.rollback(folder_store, "model", None)
    with Web(folder_store.root) as web:
        sync(one, web.url)
    assert (running(one), len(tested), web.asked) == (old.version, 2, [("index.json", None)])
    promote(folder_store)
    one.sync(folder_store)

    cli(root, "--back", "--runtime", "kiln", KILN_STORE=tmp_path / "unreachable")
    assert running(one) == old.version
    assert "no earlier good version" in cli(root, "--back", expect=2).stderr
    assert "kiln sync --back" in cli(root, "--runtime", "kiln", expect=2).stderr
    cli(root, "--retry", "--runtime", "kiln")
    assert running(one) == new.version


def test_the_watcher_restarts_the_server_after_a_move_by_hand(folder_store, root):
    watcher, versions = device(root, command=command(root), runtime=None), []
    for _ in range(2):
        versions.append(published(folder_store).version)
        watcher.sync(folder_store)
    assert f"is back at {versions[0]}" in cli(root, "--back").stdout
    for _ in range(2):
        watcher.sync(folder_store)
    assert told(root) == [*versions, versions[0]]


@pytest.mark.parametrize("how", ["self-test", "command", "slow command"])
def test_a_version_that_fails_is_left_and_not_tried_again(folder_store, root, how):
    good, tested = published(folder_store), []
    device(root, command=command(root)).sync(folder_store)
    bad = published(folder_store)

    def selftest(folder):
        tested.append(read_receipt(folder).version)
        if how == "self-test" and tested[-1] == bad.version:
            raise CheckError("Its logits differ.")

    script = command(root, bad.version) + " || sleep 600" * (how == "slow command")
    one = device(root, selftest=selftest, command=script, timeout=2)
    for _ in range(2):
        said = one.sync(folder_store).models["model"]
        assert (said.result, said.wanted, said.version) == ("failed", bad.version, good.version)
        assert (running(one), kept(root), tested) == (good.version, [good.version], [bad.version])
    assert {"self-test": "differ", "command": "exited with 1"}.get(how, "not end") in said.cause
    assert told(root)[1:] == ([] if how == "self-test" else [bad.version, good.version])
    mended = published(folder_store)
    assert (one.sync(folder_store).models["model"].result, running(one)) == ("ok", mended.version)


def test_a_device_that_fails_a_rollouts_version_takes_the_served_one(folder_store, root):
    served, bad = published(folder_store), held(folder_store)
    roll_out(folder_store, bad, canaries=["orin"])
    one = device(root, command=command(root, bad.version))
    said = one.sync(folder_store).models["model"]
    assert (running(one), said.result, said.wanted) == (served.version, "failed", bad.version)
    promotion.rollback(folder_store, "model", None)
    assert one.sync(folder_store).models["model"].result == "ok"


@pytest.mark.parametrize("fails", [False, True], ids=["good", "its command fails"])
def test_a_kill_at_any_step_leaves_current_whole_and_the_next_sync_finishes(
    folder_store, root, tmp_path, fails
):
    for _ in range(2):
        old = published(folder_store)
        device(root, command=command(root)).sync(folder_store)
    new = published(folder_store)
    one = device(root, selftest=os.path.getsize, command=command(root, new.version * fails or "x"))
    before, seen = shutil.copytree(root, tmp_path / "before", symlinks=True), set()
    final = old.version if fails else new.version
    for step in itertools.count(1):
        shutil.rmtree(root)
        shutil.copytree(before, root, symlinks=True)
        Path(f"{root}.log").write_text(f"model {old.version} {old.version}\n")
        if not killed_at(step, partial(sync, one, folder_store.address)):
            break
        seen.add(running(one))
        if step % 2:
            assert sync(one, tmp_path / "unreachable").troubles
            assert told(root)[-1] == running(one) in (old.version, final), step
        assert not one.sync(folder_store).troubles
        assert told(root)[-1] == running(one) == final, step
        hidden = [path for path in root.glob("model/versions/.*") if path.is_dir()]
        assert (len(kept(root)), hidden) == (2, []), step
    assert seen == {old.version, new.version}


def test_all_that_current_leads_to_is_on_the_disk_before_it_moves(folder_store, root, monkeypatch):
    """What a kill cannot show of a power cut."""
    one, flushed, fsync, checked = device(root), set(), os.fsync, []
    published(folder_store)
    one.sync(folder_store)
    published(folder_store)

    def noting(descriptor):
        flushed.add(os.fstat(descriptor).st_ino)
        fsync(descriptor)

    def checking(link, target, symlink_to=Path.symlink_to):
        if "current" in link.name:
            folder = link.parent / target
            needed = [folder, folder.parent, link.parent / "state.json", *folder.iterdir()]
            checked.append([path for path in needed if path.stat().st_ino not in flushed])
        symlink_to(link, target)

    monkeypatch.setattr(os, "fsync", noting)
    monkeypatch.setattr(Path, "symlink_to", checking)
    one.sync(folder_store)
    assert checked == [[]]


def test_a_version_that_takes_the_device_down_three_times_is_refused(folder_store, root):
    good = published(folder_store)
    cli(root)
    published(folder_store)
    script = f'[ "$MODEL_VERSION" = {good.version} ] || kill -9 $PPID'
    for _ in range(3):
        cli(root, "--on-change", script, expect=-signal.SIGKILL)
    assert "in each of 3 trials" in cli(root, "--on-change", script, expect=2).stderr
    assert running(device(root)) == good.version


FILL = """
import sys, pathlib, shutil
from modelkiln.client import install
from support import open_store
from support.devices import device, running
root, old, new = pathlib.Path("disk/models"), *map(open_store, ("old", "store"))
install.require_disk = lambda *_: None  # since others can fill the disk at any step
for pages in range(1000):
    shutil.rmtree(root, ignore_errors=True)
    (one := device(root)).sync(old)
    filler = pathlib.Path("disk/filler")
    filler.write_bytes(bytes(shutil.disk_usage("disk").free - 4096 * pages))
    troubles = one.sync(new).troubles
    print(running(one), "No space left" in str(troubles))
    filler.unlink()
    assert not one.sync(new).troubles and running(one) == sys.argv[1]
    if not troubles:
        break
"""


def test_a_full_disk_at_any_step_leaves_current_whole_and_refuses_no_version(
    folder_store, tmp_path
):
    old = published(folder_store, size=30_000)
    shutil.copytree(folder_store.root, tmp_path / "old")
    new = published(folder_store, size=30_000)
    (tmp_path / "fill.py").write_text(FILL)
    script = f"""
        mkdir disk; mount -t tmpfs -o size=1m none disk
        PYTHONPATH={Path(__file__).parents[1]}:$PYTHONPATH {KILN[0]} fill.py {new.version}
    """
    *full, last = with_own_mounts(script, tmp_path).stdout.splitlines()
    assert (f"{old.version} True" in full, last) == (True, f"{new.version} False")
    assert all(line.endswith("True") for line in full)


def test_damage_is_mended_and_never_passed_on_and_a_lost_state_costs_nothing(folder_store, root):
    one, current = device(root, command=command(root)), root / "model" / "current"
    first = published(folder_store)
    one.sync(folder_store)
    (current / SHARD).unlink()
    (root / "model" / "state.json").write_text("")
    assert (one.sync(folder_store).troubles, running(one)) == ([], first.version)
    stat = (current / "config.json").stat()
    (current / "config.json").write_text("[]")
    os.utime(current / "config.json", ns=(stat.st_atime_ns, stat.st_mtime_ns))
    second = published(folder_store)
    one.sync(folder_store)
    assert (running(one), told(root)) == (second.version, [first.version] * 2 + [second.version])


def test_a_missing_gpu_or_library_changes_nothing_and_refuses_nothing(
    folder_store, root, monkeypatch
):
    def gpu(found):
        for module in ("choose", "sync.follow"):
            monkeypatch.setattr(f"modelkiln.client.{module}.find_gpu", lambda: found)

    one, first = device(root), published(folder_store, targets=(CUDA, CPU))
    gpu(Gpu(80, 126))
    one.sync(folder_store)
    gpu(None)
    assert not one.sync(folder_store).troubles
    second = published(folder_store, targets=(CUDA,))
    assert one.sync(folder_store).models["model"].result == "stuck"
    gpu(Gpu(87, 126))
    said = one.sync(folder_store).models["model"]
    assert (said.result, "sm87" in said.cause, running(one)) == ("failed", True, first.version)
    gpu(Gpu(80, 126))
    assert (one.sync(folder_store).troubles, running(one)) == ([], second.version)


def test_a_stale_or_forged_index_moves_nothing(root, tmp_path, monkeypatch):
    private, public = key_pair(tmp_path, "key")
    monkeypatch.setenv("KILN_SIGNING_KEY", str(private))
    old = published(store := open_store(None))
    mirror = shutil.copytree(store.root, tmp_path / "mirror")
    new, waiting = published(store), held(store)
    roll_out(store, waiting, canaries=["other"])
    cli(root, "--public-key", public)
    assert "vouches" in kiln("verify", root / "model/current", "--public-key", public).stderr
    assert "stale mirror" in cli(root, "--store", mirror, expect=2).stderr
    store.write("index.json", store.read("index.json").data.replace(b'"other"', b'"orin"'))
    assert "was altered" in cli(root, "--device", "orin", "--public-key", public, expect=2).stderr
    assert running(device(root)) == new.version
    cli(root, "--store", mirror, "--allow-older")
    assert running(device(root)) == old.version


def test_it_reports_what_is_new_and_otherwise_a_heartbeat(folder_store, root, monkeypatch):
    entry, _ = published(folder_store), published(folder_store, "second")
    cli(root, "--device", "orin")
    assert not read_reports(folder_store).devices
    said = kiln_json("sync", "second", "--output", root, "--no-selftest", KILN_DEVICE="orin")
    assert (said["device"], said["models"]["second"]["changed"]) == ("orin", True)
    cli(root, "--device", "orin", KILN_REPORTS="true")
    sent = json.loads(folder_store.read("reports/orin.json").data)
    assert (list(sent["models"]), sent["models"]["model"]["version"]) == (
        ["model", "second"],
        entry.version,
    )
    folder_store.delete(["reports/orin.json"])
    one = device(root, runtime=None)
    for later, expected in ((HEARTBEAT / 2, []), (HEARTBEAT, ["orin"])):
        monkeypatch.setattr(reporting, "now", lambda later=later: now() + later)
        one.sync(folder_store, folder_store)
        assert list(read_reports(folder_store).devices) == expected


def test_a_jetson_is_known_by_its_serial_number(tmp_path, monkeypatch):
    (tmp_path / "serial-number").write_bytes(b"1421022012345\0")
    (tmp_path / "model").write_bytes(b"NVIDIA Jetson AGX Orin Developer Kit\0")
    monkeypatch.setattr(reporting, "_BOARD", tmp_path)
    assert reporting.own_id() == "1421022012345"
    assert reporting.hardware().startswith("NVIDIA Jetson AGX Orin Developer Kit, ")


def test_watching_backs_off_through_days_offline_and_recovers():
    pauses, week = [], 7 * 86400

    def once():
        if sum(pauses) < week:
            raise StoreError("No network.")
        return True

    def sleep(seconds):
        pauses.append(seconds)
        if sum(pauses) > week + 10_000:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        watch(once, 60, sleep)
    assert pauses[0] < pauses[1] < pauses[2] < max(pauses) <= 1.25 * LONGEST_PAUSE
    assert 45 <= min(pauses[-50:]) < 55 < 65 < max(pauses[-50:]) <= 75


def test_a_watching_process_outlasts_the_stores_absence_and_ends_on_sigterm(folder_store, root):
    words = ["sync", "model", "--output", root, "--no-selftest", "--watch", "1"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([*KILN, *words], **pipes) as process:
        try:
            assert "no version yet" in process.stdout.readline()
            for _ in range(2):
                version = published(folder_store).version
                wait_for(lambda: version in process.stdout.readline(), version)  # noqa: B023
        finally:
            process.terminate()
        assert "has no index.json" in process.communicate()[1]
    assert process.returncode == 0


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["../model"], "is not a model's name"),
        (["modle"], "Did you mean"),
        (["model", "--device", "../x"], "is not a device's id"),
        (["model", "--report-to", "https://127.0.0.1"], "takes no reports"),
        (["model", "--watch", "5", "--public-key", "absent.pem"], "Cannot read the key"),
        (["mine", "--watch", "5"], "did not make"),
        ([f"m{number}" for number in range(33)], "can follow 32"),
    ],
)
def test_bad_input_is_named(folder_store, root, words, cause):
    published(folder_store)
    (root / "mine" / "versions").mkdir(parents=True)
    assert cause in kiln("sync", *words, "--output", root, expect=2).stderr
    assert [path.name for path in root.glob("[!.]*")] == ["mine"]
