"""Rollouts in `kiln ui`, on MinIO with a signing key: the page, and the guard's DAG."""

import json
import os

import pytest
from playwright.sync_api import expect

from modelkiln.store.index import read_index
from support import ROOT, servers, task, wait_for, write_manifest
from support.browser import ask, chromium, confirm, log_in, models_page, signed_bucket
from support.devices import held, report
from support.notifying import NOTIFIER
from support.versions import published, served

pytestmark = pytest.mark.xdist_group("fleet")
SCRIPT = "<script>window.injected = true</script>"
NAME, GUARD = "tiny-q4f16_1-MLC", "modelkiln.rollouts"


@pytest.fixture(scope="module")
def ui(tmp_path_factory, minio):
    folder = tmp_path_factory.mktemp("fleet")
    notice, (store, of_store, key) = folder / "notice", signed_bucket(folder, minio, "fleet")
    write_manifest(folder / "manifests", task())
    (folder / "notifiers.py").write_text(NOTIFIER)
    settings = {
        "KILN_REPORTS": "true",
        "KILN_NOTIFIER": "notifiers.ToFile",
        "KILN_NOTIFIER_ARGS": json.dumps({"path": str(notice), "text": "{{ summary }}"}),
        "PYTHONPATH": os.pathsep.join([str(folder), str(ROOT / "src")]),
    }
    environment = os.environ | of_store | settings
    with chromium() as browser, servers.airflow_ui(folder / "manifests", environment) as ui:
        ui.browser, ui.page, ui.store, ui.notice = browser, log_in(browser, ui), store, notice
        ui.public_key = key
        yield ui


def model_page(ui, page=None):
    frame = models_page(ui, page)
    frame.get_by_role("link", name=NAME).click()
    return frame


def test_a_rollout_is_started_stopped_by_its_failures_recalled_and_another_finished(ui):
    wait_for(lambda: ui.api(f"dags/{GUARD}"), "the guard's DAG")
    assert ui.finished_run(GUARD, 1)["run_type"] == "scheduled", "with nobody to unpause it"
    old, bad = published(ui.store, NAME), held(ui.store, NAME)
    ask(frame := model_page(ui), "Roll out")
    frame.get_by_label("Share of devices").fill("0")
    frame.get_by_label("Canaries").fill("a, b")
    confirm(frame, "The lab first")
    expect(frame.locator("h1 .state")).to_have_text(["rolling out"])
    viewer = log_in(ui.browser, ui, "viewer")
    expect(desk := model_page(ui, viewer).locator("#desk")).to_contain_text("to 2 canaries")
    assert desk.locator("button").count() == 0
    viewer.context.close()
    ask(frame, "Widen")
    expect(frame.locator(".canaries")).to_have_text("Canaries no report a, b")
    frame.get_by_label("Share of devices").fill("100")
    confirm(frame, "Nobody complained")
    expect(frame.get_by_role("alert")).to_contain_text("No device has reported")
    frame.get_by_role("link", name="Cancel").click()

    ask(stale := model_page(ui, tab := ui.page.context.new_page()), "Widen")

    cause = SCRIPT + " {{ 6 * 7 }}"
    report(ui.store, "a", old, failed=bad, cause=cause)
    report(ui.store, "b", bad, tokens_per_second=41.5)
    for number in range(120):
        report(ui.store, f"orin-{number:03}", old)
    frame.get_by_role("link", name="Devices").click()
    expect(frame.locator(".rollout")).to_contain_text("1 running and 1 failed, of 2")
    tally = frame.locator("#versions tr", has_text=bad.version)
    expect(tally).to_contain_text("41.5")
    expect(tally.locator(".failed, .up-to-date")).to_have_text(["1 failed"])
    expect(frame.locator("#versions .failed")).to_have_count(1)
    expect(frame.locator("#devices tbody tr").first).to_contain_text(cause)
    expect(frame.get_by_text("Page 1 of 2")).to_be_visible()
    frame.get_by_label("State").select_option("failed")
    frame.get_by_role("button", name="Apply").click()
    expect(frame.locator("#devices tbody tr")).to_have_count(1)
    assert frame.locator("body").evaluate("() => window.injected") is None

    assert ui.end_of(ui.trigger(GUARD))[0] == "success"
    stale.get_by_label("Failure limit").fill("90")
    confirm(stale, "From before the stop")
    expect(stale.get_by_role("alert")).to_contain_text(f"{bad.version} has stopped")
    tab.close()
    assert f"{bad.version} has stopped at 2 canaries. 1 of 2" in ui.notice.read_text()
    assert cause in ui.notice.read_text()
    ui.notice.unlink()
    assert (ui.end_of(ui.trigger(GUARD))[0], ui.notice.exists()) == ("success", False)
    expect((frame := model_page(ui)).locator("h1 .state")).to_have_text(["rollout stopped"])
    ask(frame, "Widen")
    expect(frame.locator(".failure")).to_have_text(f"a failed {cause}")
    expect(frame.locator(".canaries")).to_have_text(["Canaries failed a", "Canaries running b"])
    frame.get_by_label("Share of devices").fill("100")
    confirm(frame, "All the same")
    expect(frame.get_by_role("alert")).to_contain_text("Recall it, or raise the failure limit.")
    expect(frame.get_by_label("Reason")).to_have_value("All the same")
    expect(frame.get_by_label("Share of devices")).to_have_value("100")
    ask(frame := model_page(ui), "Recall")
    confirm(frame, "It crashes")
    expect(frame.locator("h1 .state")).to_have_text(["held", "rolled back"])
    assert (served(ui.store), read_index(ui.store).rollouts) == ({NAME: old.version}, {})
    ask(frame, "Promote")
    expect(frame.locator("#objection")).to_contain_text("recalled by admin")
    confirm(frame, "To unpin it")
    expect(frame.get_by_role("alert")).to_contain_text("(It crashes). 1 of 2 devices failed")

    good = held(ui.store, NAME)
    frame = model_page(ui)
    for button, share in (("Roll out", "5"), ("Widen", "50"), ("Widen", "100")):
        assert served(ui.store) == {NAME: old.version}
        ask(frame, button)
        frame.get_by_label("Share of devices").fill(share)
        if button == "Widen":
            frame.get_by_label("Override").check()
        confirm(frame, "It holds")
        expect(frame.locator("#history")).to_be_visible()
    assert served(ui.store) == {NAME: good.version}
    expect(frame.locator("#history")).to_contain_text(f"rolled out to 50% {good.version}")
    expect(frame.locator("#history")).to_contain_text("failure limit 10%; canaries: a, b")
    assert not read_index(ui.store, ui.public_key).rollouts
