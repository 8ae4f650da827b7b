"""`kiln ui`, with its real scheduler, in a real browser."""

import json
import os
import re
import shutil
import urllib.error
import urllib.request
from contextlib import suppress

import psutil
import pytest
from playwright.sync_api import expect, sync_playwright

from modelkiln.store.index import read_index
from modelkiln.store.records import now
from modelkiln.store.status import Report, Status, status_key
from support import CPU, open_store, servers, task, tool, wait_for, write_manifest
from support.delivery import offer_library
from support.versions import made_up, offer, published, served, uploaded

pytestmark = pytest.mark.xdist_group("ui")
SCRIPT = "<script>window.injected = true</script>"
expect.set_options(timeout=60_000)


def write_manifests(folder, **changes):
    write_manifest(folder, task(model_id="nightly"), task(SCRIPT, "broken"), name="scheduled")
    chosen = task(model_id="chosen", **changes)
    return write_manifest(folder, chosen, task(model_id="ignored"), name="manual", schedule=None)


@pytest.fixture(scope="module")
def airflow(tmp_path_factory):
    """One test runs each of its DAGs."""
    chromium, folder = tool("chromium"), tmp_path_factory.mktemp("ui")
    manifests, store = folder / "manifests", open_store(folder / "store")
    write_manifests(manifests)
    environment = os.environ | {"KILN_HOME": str(folder), "KILN_STORE": store.address}
    with servers.airflow_ui(manifests, environment) as ui, sync_playwright() as playwright:
        quiet = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
        page = playwright.chromium.launch(executable_path=chromium, args=quiet).new_page()
        page.set_default_timeout(120_000)
        ui.page, ui.store, ui.manifests, ui.urls = page, store, manifests, set()
        page.on("request", lambda request: ui.urls.add(request.url))
        page.goto(ui.address)
        for field, value in ui.login.items():
            page.fill(f"input[name={field}]", value)
        page.keyboard.press("Enter")
        expect(page.get_by_role("link", name="Models")).to_be_visible()
        yield ui


@pytest.fixture
def ui(airflow):
    """With an empty store, whatever ran before."""
    root = airflow.store.root
    yield airflow
    write_manifests(airflow.manifests)
    if root.is_dir():
        shutil.rmtree(root)
    root.unlink(missing_ok=True)


def finished_run(ui, dag, number):
    run = ui.finished_run(dag, number)
    tasks = ui.api(f"dags/{dag}/dagRuns/{run['dag_run_id']}/taskInstances")["task_instances"]
    return run, {item["task_id"].removesuffix("-q4f16_1-MLC"): item["state"] for item in tasks}


def asset_updates(ui, dag):
    return ui.api(f"assets/events?source_dag_id=modelkiln_{dag}")["total_entries"]


def hosts_asked(ui):
    return {url.split("/")[2] for url in ui.urls if url.startswith("http")}


def models_page(ui):
    ui.page.goto(f"{ui.address}/plugin/models")
    return ui.page.frame_locator("iframe")


def test_it_listens_on_loopback_only_and_the_page_needs_a_login(ui):
    listening = set()
    for process in psutil.Process(ui.process.pid).children(recursive=True):
        with suppress(psutil.NoSuchProcess):  # those that parse a DAG file come and go
            listening |= {c.laddr.ip for c in process.net_connections() if c.status == "LISTEN"}
    assert listening == {"127.0.0.1"}
    for path in ("", "model?name=x", "static/page.css"):
        with pytest.raises(urllib.error.HTTPError) as caught:
            urllib.request.urlopen(f"{ui.address}/modelkiln/{path}")
        with caught.value:
            assert caught.value.code == 401


def test_an_empty_store_shows_every_build_as_never_built(ui):
    frame = models_page(ui)
    expect(frame.get_by_text("has nothing published yet")).to_be_visible()
    expect(frame.locator("tbody .state")).to_have_text(["never built"] * 4)


def test_a_scheduled_run_publishes_what_it_can_updates_the_asset_and_is_red(ui):
    offer_library(ui.manifests / "manual.json", ui.store)
    wait_for(
        lambda: ui.api("dags/modelkiln_scheduled", "PATCH", is_paused=False),
        "the DAG",
    )
    run, states = finished_run(ui, "modelkiln_scheduled", 1)
    assert (run["run_type"], run["state"]) == ("scheduled", "failed")
    assert states == {
        "plan": "success",
        "nightly": "success",
        "broken": "failed",
        "publish_index": "failed",
        "announce_index": "success",
    }
    assert (list(served(ui.store)), asset_updates(ui, "scheduled")) == (["nightly-q4f16_1-MLC"], 1)

    frame = models_page(ui)
    frame.get_by_role("link", name="nightly").click()
    expect(frame.get_by_role("row", name="KV cache")).to_contain_text("524.3 kB")
    expect(frame.locator("blockquote")).to_contain_text("Lorem ipsum")
    models_page(ui).get_by_role("link", name="Task log").click()
    expect(ui.page.get_by_text("Cannot read the model folder").first).to_be_visible()
    assert "/tasks/broken-q4f16_1-MLC" in ui.page.url
    assert hosts_asked(ui) == {ui.address[7:]}


def trigger(ui, *switches):
    page = ui.page
    page.goto(f"{ui.address}/dags/modelkiln_manual")
    page.get_by_role("button", name="Trigger").first.click()
    form = page.get_by_role("dialog")
    form.locator("#element_models").click()
    page.get_by_role("option", name="chosen").click()
    for name in switches:
        form.locator(f"label:has(input[name=element_{name}])").click()
    expect(form.get_by_text("chosen").first).to_be_visible()
    with page.expect_response(
        lambda reply: reply.request.method == "POST" and reply.url.endswith("dagRuns")
    ):
        form.get_by_role("button", name="Trigger").click()


def test_the_trigger_form_selects_models_and_offers_force_and_dry_run(ui):
    offer_library(ui.manifests / "manual.json", ui.store)
    trigger(ui)
    run, states = finished_run(ui, "modelkiln_manual", 1)
    assert (run["state"], states["chosen"], states["ignored"], asset_updates(ui, "manual")) == (
        "success",
        "success",
        "skipped",
        1,
    )
    index = ui.store.read("index.json")
    trigger(ui, "force", "dry_run")
    run, states = finished_run(ui, "modelkiln_manual", 2)
    summary = ui.api(
        f"dags/modelkiln_manual/dagRuns/{run['dag_run_id']}/taskInstances/publish_index/xcomEntries/summary",
    )
    assert re.search("would build.*forced|forced.*would build", json.dumps(summary["value"]))
    assert (run["state"], states["chosen"], states["announce_index"]) == (
        "success",
        "skipped",
        "skipped",
    )
    assert (ui.store.read("index.json"), asset_updates(ui, "manual")) == (index, 1)

    write_manifests(ui.manifests, conv_template="gpt2")
    expect(models_page(ui).locator("tbody tr", has_text="chosen")).to_contain_text("out of date")


def test_the_page_filters_sorts_and_opens_a_model_by_keyboard_and_text_stays_text(ui):
    run = {"target": CPU, "device": "CPU", "prompt": "Hi", "answer": SCRIPT}
    published(ui.store, "nightly-q4f16_1-MLC", manifest="scheduled", checks={"runs": [run]})
    offer(ui.store, uploaded(ui.store, "chosen-q4f16_1-MLC", manifest="manual"), hold=True)
    failure = Report(request="", cause=SCRIPT, run_id="run", at=now())
    ui.store.write(
        status_key("scheduled"), Status(builds={"broken-q4f16_1-MLC": failure}).to_bytes()
    )
    frame = models_page(ui)
    expect(frame.locator("tbody .state")).to_have_text(
        ["failed", "out of date", "never built", "published"]
    )
    expect(frame.locator("tbody tr").first).to_contain_text(SCRIPT)
    assert frame.locator("body script").count() == 0
    frame.get_by_role("link", name="Model", exact=True).click()
    expect(frame.locator("tbody th a")).to_contain_text(["broken", "chosen", "ignored", "nightly"])

    frame.get_by_label("Filter").fill("NIGHT")
    ui.page.keyboard.press("Enter")
    expect(frame.locator("tbody tr")).to_have_count(1)
    frame.get_by_role("link", name="Age").focus()
    ui.page.keyboard.press("Tab")
    ui.page.keyboard.press("Enter")
    expect(frame.locator("blockquote")).to_have_text(SCRIPT)
    assert frame.locator("body").evaluate("() => window.injected") is None
    expect(frame.locator("pre").first).to_contain_text(
        f"kiln pull nightly-q4f16_1-MLC --store {ui.store.address}"
    )
    assert hosts_asked(ui) == {ui.address[7:]}


def test_a_degraded_version_shows_its_remedy_and_its_answers_beside_the_sources(ui):
    def scored(kl, **more):
        quality = {"text": "t", "text_sha256": "0", "tokens": 9, "top1": 1, "kl": kl} | more
        return {"quality": quality | {"perplexity": 9, "source_perplexity": 9}}

    said = {"prompt": "Who?", "max_tokens": 9, "key": "", "answer": SCRIPT, "loops": True}
    checks = scored(0.93) | {
        "answers": [said | {"source_answer": "Austen.", "source_loops": False}]
    }
    source = published(ui.store, "nightly-q4f16_1-MLC", manifest="scheduled", checks=checks).source
    published(ui.store, "alike", source=source, checks=scored(0.1))
    published(ui.store, "unlike", source=source, checks=scored(0.1, method={"revision": 2}))
    frame = models_page(ui)
    frame.get_by_label("Filter").fill("degraded")
    ui.page.keyboard.press("Enter")
    expect(frame.locator("tbody tr")).to_have_count(1)
    expect(frame.locator("tbody tr")).to_contain_text(re.compile('"calibrate": true.*plain', re.S))
    frame.get_by_role("link", name="nightly").click()
    expect(frame.locator("h1 .mark")).to_have_text("degraded")
    expect(frame.locator(".answers td")).to_have_text([f"loops {SCRIPT}", "Austen."])
    expect(frame.locator("svg circle")).to_have_count(2)


def test_a_thousand_models_are_paged(ui):
    published(ui.store, "nightly-q4f16_1-MLC", manifest="scheduled", size=2000)
    index = read_index(ui.store)
    index.models |= {f"m{n:04}": made_up(f"m{n:04}", {"file": b"x" * n}) for n in range(1000)}
    ui.store.write("index.json", index.to_bytes())
    frame = models_page(ui)
    expect(frame.get_by_text("Page 1 of 11")).to_be_visible()
    frame.get_by_role("link", name="Size").click()
    expect(frame.locator("[aria-sort=ascending]")).to_have_text("Size")
    frame.get_by_role("link", name="Next").click()
    expect(frame.locator("tbody th a").first).to_have_text("m0100")


def test_a_store_that_cannot_be_read_still_gives_a_page(ui):
    ui.store.root.write_text("not a folder")
    frame = models_page(ui)
    expect(frame.get_by_role("alert")).to_contain_text("The store cannot be read")
    expect(frame.locator("tbody .state")).to_have_text(["unknown"] * 4)
