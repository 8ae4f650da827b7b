"""The Models page of `kiln ui`, on MinIO with a signing key, in a real browser."""

import os
import re
import urllib.error
import urllib.request
from contextlib import suppress

import psutil
import pytest
from playwright.sync_api import expect

from modelkiln.store import promotion
from modelkiln.store.history import changes
from modelkiln.store.index import read_index
from modelkiln.store.records import now
from modelkiln.store.status import Report, Status, status_key
from support import CPU, servers, task, write_manifest
from support.browser import ask, chromium, confirm, log_in, models_page, signed_bucket
from support.cases import capitals, write_cases
from support.delivery import deliver
from support.devices import report, roll_out
from support.models import SMOLLM
from support.versions import made_up, offer, published, served, uploaded

pytestmark = pytest.mark.xdist_group("page")
SCRIPT = "<script>window.injected = true</script>"
NAME = "nightly-q4f16_1-MLC"


def write_manifests(folder, **changes):
    write_manifest(
        folder, task(model_id="nightly", **changes), task(SCRIPT, "broken"), name="scheduled"
    )
    write_manifest(folder, task(model_id="chosen"), task(model_id="ignored"), name="manual")


@pytest.fixture(scope="module")
def airflow(tmp_path_factory, minio):
    folder = tmp_path_factory.mktemp("page")
    manifests, (store, settings, key) = folder / "manifests", signed_bucket(folder, minio, "page")
    write_manifests(manifests)
    with chromium() as browser, servers.airflow_ui(manifests, os.environ | settings) as ui:
        ui.browser, ui.page, ui.store, ui.manifests = browser, log_in(browser, ui), store, manifests
        ui.public_key, ui.settings = key, settings
        yield ui


@pytest.fixture
def ui(airflow):
    """With an empty store, whatever ran before."""
    yield airflow
    write_manifests(airflow.manifests)
    airflow.store.delete([item.key for item in airflow.store.scan("")])


def test_it_listens_on_loopback_only_and_the_page_needs_a_login(ui):
    listening = set()
    for process in psutil.Process(ui.process.pid).children(recursive=True):
        with suppress(psutil.NoSuchProcess):  # those that parse a DAG file come and go
            listening |= {c.laddr.ip for c in process.net_connections() if c.status == "LISTEN"}
    assert listening == {"127.0.0.1"}
    for path in ("", "model?name=x", "compare", "decide", "fleet", "static/page.css"):
        with pytest.raises(urllib.error.HTTPError) as caught:
            urllib.request.urlopen(f"{ui.address}/modelkiln/{path}")
        with caught.value:
            assert (caught.value.code, b"Log in again" in caught.value.read()) == (401, True)


def test_an_empty_store_shows_every_build_as_never_built(ui):
    frame = models_page(ui)
    expect(frame.get_by_text("has nothing published yet")).to_be_visible()
    expect(frame.locator("tbody .state")).to_have_text(["never built"] * 4)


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
        ["failed", "out of date", "held", "never built", "published"]
    )
    expect(frame.locator("tbody tr").first).to_contain_text(SCRIPT)
    assert frame.locator("body script").count() == 0
    assert frame.get_by_role("link", name="Task log").count() == 0, "this Airflow has no such run"
    frame.get_by_role("link", name="Model", exact=True).click()
    expect(frame.locator("[aria-sort=ascending]")).to_have_text("Model")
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
    assert ui.page.hosts == {ui.address[7:]}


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
    expect(frame.locator("h1 .state")).to_have_text(["published", "degraded"])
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
    ui.store.write("index.json", b"{")
    frame = models_page(ui)
    expect(frame.get_by_role("alert")).to_contain_text("The store cannot be read")
    expect(frame.locator("tbody .state")).to_have_text(["unknown"] * 4)


def version(ui, language, answer="Austen.", hold=False, **fields):
    said = {"prompt": "Who wrote Emma?", "max_tokens": 9, "key": "", "loops": False}
    run = {"target": CPU, "device": "CPU", "prompt": "Hi", "answer": "\n\n"}
    fields = {"checks": {"answers": [said | {"answer": answer}], "runs": [run]}} | fields
    message = f"Answer in {language}."
    entry = uploaded(ui.store, NAME, manifest="scheduled", system_message=message, **fields)
    offer(ui.store, entry, hold=hold)
    return entry


def model_page(ui, page=None):
    frame = models_page(ui, page)
    frame.get_by_role("link", name="nightly").click()
    return frame


def test_a_bad_version_is_held_and_rejected_and_a_good_one_promoted_and_rolled_back(ui):
    first = version(ui, "English")
    ask(frame := model_page(ui), "Hold")
    confirm(frame, "A release freeze")
    expect(frame.locator("h1 .state")).to_have_text(["pinned"])

    bad = version(ui, "Latin", SCRIPT)
    frame = model_page(ui)
    expect(frame.locator("h1 .state")).to_have_text(["held", "pinned"])
    frame.locator("#desk").get_by_role("link", name=bad.version).click()
    expect(frame.locator("#shown")).to_have_text(f"Version {bad.version}, which is held")
    expect(frame.locator("dl")).to_contain_text("Answer in Latin.")
    expect(frame.locator("pre").first).to_contain_text(f"--version {bad.version}")
    frame.get_by_role("link", name="Compare with the served one").click()
    marks = frame.locator("#differences mark")
    expect(marks).to_contain_text(["English", "Latin", "Austen.", SCRIPT])
    sides = [f"Served: {first.version}", f"Held: {bad.version}"]
    expect(frame.locator("#differences thead th")).to_have_text(sides)
    expect(frame.locator("#differences")).not_to_contain_text("Context")
    frame.get_by_role("link", name="Back to the model").click()
    ask(frame, "Reject")
    confirm(frame, SCRIPT)
    expect(frame.locator("#history tbody tr").first).to_contain_text(f"admin: {SCRIPT}")
    assert (offer(ui.store, bad), served(ui.store)) == ("rejected", {NAME: first.version})

    good = version(ui, "plain English")
    ask(frame := model_page(ui), "Promote")
    expect(frame.locator("#effect")).to_contain_text(f"{good.version} in place of {first.version}")
    assert served(ui.store) == {NAME: first.version}
    confirm(frame, "It reads well")
    expect(frame.locator("h1 .state")).to_have_text(["published"])
    assert served(ui.store) == {NAME: good.version}
    ask(frame, "Roll back")
    confirm(frame, "Too slow")
    expect(frame.locator("h1 .state")).to_have_text(["held", "rolled back"])
    assert served(ui.store) == {NAME: first.version}
    authors = [c.author for c in changes(ui.store, read_index(ui.store), NAME) if c.author]
    assert read_index(ui.store, ui.public_key).is_rolled_back(NAME)
    assert {author.by for author in authors} == {"admin"}
    assert [a.why for a in authors] == ["Too slow", "It reads well", SCRIPT, "A release freeze"]

    frame.get_by_role("combobox", name="Compare").select_option(label=bad.version)
    frame.get_by_role("button", name="Compare").click()
    expect(marks).to_contain_text(["Latin", "plain English"])
    sides = [f"Rejected: {bad.version}", f"Rolled back: {good.version}"]
    expect(frame.locator("#differences thead th")).to_have_text(sides)
    assert frame.locator("body").evaluate("() => window.injected") is None


def test_a_retrained_adapter_is_marked_and_the_rollouts_form_says_what_devices_fetch(ui):
    def with_adapters(support, hold):
        files = {"params_shard_0.bin": b"w" * 9000, "adapter-support.npz": support * 3000}
        common = {"source": SCRIPT, "license": None, "rank": 8, "memory": 3000}
        adapters = {
            name: common | {"key": commit, "commit": commit, "files": [f"adapter-{name}.npz"]}
            for name, commit in {"legal": "same", "support": support.decode()}.items()
        }
        entry = made_up(NAME, files, manifest="scheduled", adapters=adapters)
        for path, data in files.items():
            ui.store.write(entry.prefix + path, data)
        offer(ui.store, entry, hold=hold)
        return entry

    with_adapters(b"a", hold=False)
    retrained = with_adapters(b"b", hold=True)
    frame = model_page(ui)
    frame.locator("#desk").get_by_role("link", name=retrained.version).click()
    expect(frame.locator("#adapters tbody th")).to_contain_text([SCRIPT, "support differs from"])
    expect(frame.locator("#adapters .mark")).to_have_count(1)
    ask(frame, "Roll out")
    expect(frame.locator("#download")).to_contain_text("will fetch 3.0 kB")
    expect(frame.locator("#differences")).to_contain_text("Adapter support")
    expect(frame.locator("#differences")).not_to_contain_text("Adapter legal")


def test_a_mixed_version_draws_its_bits_by_layer(ui):
    bits = {"embed": 6, "0.qkv": 8, "0.up": 3, "1.up": 4, "2.qkv": 5, "2.up": 4}
    weights = {"key": "k", "converter": "c", "commit": "c", "budget": 90_000_000, "bits": bits}
    version(ui, "English", weights=weights)
    frame = model_page(ui)
    expect(frame.locator("main")).to_contain_text("Chosen within 90.0 MB. embed has 6 bits.")
    bars = frame.get_by_role("img", name="The bits of qkv, from the first layer: 8, 5")
    first, last = (bar.bounding_box() for bar in bars.locator("rect").all())
    assert last["height"] / first["height"] == pytest.approx(5 / 8, abs=0.02)
    assert last["x"] > first["x"] + 2 * first["width"]  # the layer between them has none


def test_an_embedder_shows_its_own_figures_and_why_it_would_spoil_an_index(ui):
    parity = {
        "text": SCRIPT,
        "text_sha256": "a",
        "inputs": 70,
        "least_cosine": 0.9,
        "neighbours": 0.8,
    }

    def embedder(cosine, **more):
        checks = {"parity": parity | {"cosine": cosine}}
        entry = made_up(
            NAME, {"a": b"a"}, manifest="scheduled", task="embedding", checks=checks, **more
        )
        ui.store.write(entry.prefix + "a", b"a")
        offer(ui.store, entry, hold=bool(more))
        return entry

    served = embedder(0.9876)
    embedder(0.95, drift={"version": served.version, "obstacle": "its vectors move by 30%"})
    frame = model_page(ui)
    expect(frame.locator("main")).to_contain_text("an embedder")
    expect(frame.locator("main")).to_contain_text(
        "cosine 0.9876 (least 0.9000), same neighbours 80%"
    )
    expect(frame.locator("main")).to_contain_text("would spoil a vector index made with")
    ask(frame, "Promote")
    expect(frame.locator("#differences")).to_contain_text("its vectors move by 30%")


@pytest.mark.parametrize("when", ["before the form", "on the form"])
def test_a_button_acts_only_on_the_version_that_was_on_the_screen(ui, when):
    first, _ = version(ui, "English"), version(ui, "French", hold=True)
    frame = model_page(ui)
    expect(frame.get_by_role("button", name="Promote")).to_be_visible()
    if when == "on the form":
        ask(frame, "Promote")
    unseen = version(ui, "Latin", hold=True)
    if when == "on the form":
        confirm(frame, "It reads well")
    else:
        frame.get_by_role("button", name="Promote").click()
    expect(frame.get_by_role("alert")).to_contain_text(f"{unseen.version} waits")
    if when == "on the form":
        expect(frame.get_by_label("Reason")).to_have_value("It reads well")
    assert served(ui.store) == {NAME: first.version}


def test_a_viewer_decides_nothing_and_nor_does_a_form_from_elsewhere(ui):
    _, held = version(ui, "English"), version(ui, "French", hold=True)
    ask(frame := model_page(ui), "Promote")
    url = f"{ui.address}/modelkiln/{frame.locator('form').get_attribute('action')}"
    form = {"token": frame.locator("[name=token]").input_value(), "reason": "Because"}
    before, viewer = ui.store.read("index.json"), log_in(ui.browser, ui, "viewer")
    frame = model_page(ui, viewer)
    expect(frame.locator("#desk")).to_contain_text("you need a role that may edit")
    assert frame.locator("#desk button").count() == 0
    for reply in (viewer.request.get(url), viewer.request.post(url, form=form)):
        assert (reply.status, "needs a role" in reply.text()) == (403, True)
    viewer.context.close()

    post = ui.page.request.post
    assert [
        post(url, form={"reason": "Because"}).status,
        post(url, form=form | {"token": "\u00e9"}).status,
        post(url.replace("promote", "reject"), form=form).status,
        post(url, form=form, headers={"Sec-Fetch-Site": "same-site"}).status,
        post(url, form=form | {"reason": " "}).status,
    ] == [403, 403, 403, 403, 400]
    assert ui.store.read("index.json") == before
    generation = read_index(ui.store).generation
    twice = """([url, form]) => Promise.all([1, 2].map(async () =>
        (await fetch(url, {method: "POST", body: new URLSearchParams(form)})).status))"""
    assert ui.page.evaluate(twice, [url, form]) == [200, 200], "as a double click sends it"
    assert (served(ui.store), read_index(ui.store).generation) == (
        {NAME: held.version},
        generation + 1,
    )
    published(ui.store, "other")
    assert [post(url, form=form).status, post(url, form=form | {"reason": "No"}).status] == [
        200,
        409,
    ]


def test_an_ended_session_keeps_the_reason_and_leads_to_the_login(ui):
    first, _ = version(ui, "English"), version(ui, "French", hold=True)
    page = log_in(ui.browser, ui)
    ask(frame := model_page(ui, page), "Promote")
    page.context.clear_cookies()
    confirm(frame, SCRIPT)
    expect(frame.get_by_role("alert")).to_contain_text("session has ended")
    expect(frame.get_by_role("alert")).to_have_css("border-left-width", "3px")
    expect(frame.get_by_label("Reason")).to_have_value(SCRIPT)
    frame.get_by_role("link", name="Log in again").click()
    expect(page.locator("input[name=username]")).to_be_visible()
    page.context.close()
    assert served(ui.store) == {NAME: first.version}


def test_every_state_that_applies_is_shown_also_while_the_manifest_has_a_typo(ui):
    version(ui, "English", checks={"degraded": "It loops."}, warnings=["It is cut short."])
    version(ui, "French")
    promotion.rollback(ui.store, NAME, None)
    failure = Report(request="", cause="No disk.", run_id="run", at=now())
    ui.store.write(status_key("scheduled"), Status(builds={NAME: failure}).to_bytes())
    row = models_page(ui).locator("tbody tr", has_text="nightly")
    states = ["held", "rolled back", "out of date", "degraded", "warned"]
    expect(row.locator(".state")).to_have_text(["failed", *states])
    expect(row).to_contain_text(re.compile("No disk.*It loops.*It is cut short", re.S))

    write_manifests(ui.manifests, quantisation="q0f16")
    frame = models_page(ui)
    states.remove("out of date")
    expect(frame.get_by_role("alert")).to_contain_text("quantisation")
    expect(row.locator(".state")).to_have_text(["failed", "broken manifest", *states])
    expect(frame.locator("tbody tr")).to_have_count(4)
    (ui.manifests / "scheduled.json").write_text('{"tasks": [')
    frame = models_page(ui)
    frame.get_by_label("State").select_option("rolled back")
    frame.get_by_role("button", name="Apply").click()
    expect(frame.locator("tbody .state")).to_have_text(["failed", "broken manifest", *states])


def test_a_version_from_long_ago_opens_and_is_rolled_back_to(ui):
    first, _ = version(ui, "English"), version(ui, "French")
    for _ in range(50):
        published(ui.store, "other", targets=())
    frame = model_page(ui)
    frame.get_by_role("link", name="Earlier generations").click()
    frame.get_by_role("link", name=first.version).click()
    ask(frame, "Roll back to this version")
    confirm(frame, "It was better")
    expect(frame.locator("#shown")).to_have_text(f"Version {first.version}, which is served")


def test_the_sidebar_leaves_a_model_and_copied_resets_and_an_empty_answer_says_so(ui):
    version(ui, "English")
    frame = model_page(ui)
    expect(frame.locator("blockquote")).to_have_text("(an empty answer)")
    (button := frame.locator("[data-copy]").first).click()
    expect(button).to_have_text("Copied")
    expect(button).to_have_text("Copy")
    ui.page.get_by_role("link", name="Models", exact=True).click()
    expect(frame.locator("h1")).to_have_text("Models")


def test_on_a_phone_no_page_scrolls_sideways_and_answers_have_its_width(ui):
    answer = "Emma was written by Jane Austen, and first published in December 1815. " * 2
    old = version(ui, "English", answer)
    new = version(ui, "x" * 200, answer.replace("Jane", "John"), hold=True, warnings=["y" * 200])
    published(ui.store, "Meta-Llama-3.1-8B-Instruct_with_a_long_tail-q4f16_ft-MLC")
    report(ui.store, "d" * 128, old, failed=new, cause="z" * 300)
    seen = roll_out(ui.store, new, 5, ["d" * 128, "orin-01"]).index.state(NAME)
    phone = ui.page.context.new_page()
    phone.set_viewport_size({"width": 320, "height": 640})
    for path in (
        "?",
        "model?",
        f"compare?old={old.version}&new={new.version}",
        f"decide?action=rollout&seen={seen.digest}&to={new.version}",
        "fleet?",
    ):
        assert phone.goto(f"{ui.address}/modelkiln/{path}&name={NAME}").ok
        assert phone.evaluate("document.documentElement.scrollWidth") <= 320, path
        cells = phone.locator(".answers td, #differences tbody td").all()
        assert bool(cells) == (path not in ("?", "fleet?"))
        assert all(cell.bounding_box()["width"] > 240 for cell in cells), path
    phone.close()


def test_a_system_message_that_spoils_a_real_model_is_held_and_its_lost_cases_are_shown(
    ui, tmp_path
):
    cases = capitals(100)
    cases[25]["id"] = SCRIPT
    keys = {
        "conv_template": "chatml",
        "cases": write_cases(tmp_path / "capitals.jsonl", cases).name,
    }
    keys |= {"devices": {"name": "orin-nano-8gb", "target": CPU}}
    spoiled = {"system_message": "Always answer with a story that begins: Once upon a time"}
    with pytest.MonkeyPatch.context() as patch:
        for name, value in ui.settings.items():
            patch.setenv(name, value)
        paths = (
            write_manifest(tmp_path, task(SMOLLM, "nightly", **keys | more), name="scheduled")
            for more in ({}, spoiled)
        )
        good, bad = (deliver(path, ui.store).outcomes[0] for path in paths)
    assert (bad.waits, served(ui.store)) == (True, {NAME: good.version})
    report(ui.store, "orin", read_index(ui.store).models[NAME], tokens_per_second=91.5)

    frame, paired = model_page(ui), bad.cases.against
    expect(frame.locator("#flips h2")).to_contain_text(
        f"{paired.lost} lost and {paired.won} won, of 100"
    )
    expect(frame.locator("#lost tbody tr")).to_have_count(min(paired.lost, 50))
    lost = frame.locator("#lost tbody tr", has_text=SCRIPT)
    expect(lost.locator("th")).to_contain_text("Name the capital of France.")
    expect(lost.locator("td")).to_contain_text(
        [re.compile("Paris.*Passes", re.S), "It lacks 'Paris'", ""]
    )
    assert frame.locator("body script").count() == 0
    expect(frame.locator("#cases")).to_contain_text(str(good.cases))
    expect(frame.locator("#trends figcaption")).to_have_text(["Pass rate", "Size"])
    expect(frame.locator("#trends circle")).to_have_count(4)
    expect(frame.locator("#fits")).to_contain_text(
        re.compile(r"Fits: .* of 5\.2 GB.*Orin1\s*91\.5", re.S)
    )
    ask(frame, "Promote")
    expect(frame.locator(".problem")).to_contain_text(f"lost {paired.lost} and won {paired.won}")
    expect(frame.locator("#lost")).to_be_visible()
