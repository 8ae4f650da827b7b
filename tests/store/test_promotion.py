"""What an operator sees and decides in a shell."""

import getpass
import json
import os
import pty
import subprocess
import tracemalloc
from datetime import timedelta

import pytest

from modelkiln.cli import inspecting
from modelkiln.client.describe import Line
from modelkiln.store import gc, promotion
from modelkiln.store.index import INDEX, history_key, read_index
from support import KILN, kiln, kiln_json, open_store
from support.versions import offer, promote, published, served, uploaded


@pytest.fixture
def store(bucket, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("KILN_STORE", bucket)
        patch.delenv("SUDO_USER", raising=False)
        yield open_store(bucket)


def held(store, **fields):
    entry = uploaded(store, **fields)
    assert offer(store, entry, hold=True) == "held"
    return entry


def test_what_waits_is_shown_and_only_the_version_that_was_named_is_released(store):
    one, two = published(store), published(store)
    kiln("rollback", "model")
    unseen = held(store)
    assert f"is rolled back and has {unseen.version} on hold" in kiln("list").stderr
    assert [(e["held"], e["pinned"]) for e in kiln_json("list")] == [(unseen.version, True)]
    assert f"{unseen.version} held" in kiln("history", "model").stdout
    listed = kiln_json("history", "model")
    assert [item["versions"]["model"] for item in listed] == [e.version for e in (one, two, one)]
    assert [item["held"] for item in listed[0]["events"]] == [{"model": unseen.version}]

    refusal = kiln("promote", "model", "--version", two.version, expect=2).stderr
    assert (f"{unseen.version} waits" in refusal, served(store)) == (True, {"model": one.version})
    kiln("promote", "model", "--version", "", expect=2)
    said = kiln("promote", "model", "--version", unseen.version).stderr
    assert f"releases {unseen.version}, in place of {one.version}" in said
    assert served(store) == {"model": unseen.version}


@pytest.mark.parametrize("answer", ["y", "n", "y, too late"])
def test_at_a_terminal_promote_shows_the_difference_and_asks(store, answer):
    one, two = published(store), held(store, conv_template="chatml")
    ours, theirs = pty.openpty()
    with subprocess.Popen([*KILN, "promote", "model"], stdin=theirs, stderr=theirs) as process:
        os.close(theirs)
        said = ""
        while "[y/N]" not in said:
            said += os.read(ours, 4096).decode()
        if "late" in answer:
            held(store)
        os.write(ours, f"{answer[0]}\n".encode())
    os.close(ours)
    assert (f"releases {two.version}" in said, "+ Name: chatml" in said) == (True, True)
    expected = {"y": (0, two), "n": (1, one), "y, too late": (2, one)}[answer]
    assert (process.returncode, read_index(store).models["model"]) == expected


@pytest.mark.parametrize("how", ["hold", "version", "generation", "all"])
def test_holding_or_rolling_back_to_what_is_served_pins_it(store, how):
    one = published(store)
    words = {
        "hold": ["hold", "model"],
        "version": ["rollback", "model", "--to", one.version],
        "generation": ["rollback", "model", "--to", 1],
        "all": ["rollback", "--all", "--to", 1],
    }
    assert "It stays so" in kiln(*words[how]).stderr
    assert (offer(store, uploaded(store)), served(store)) == ("held", {"model": one.version})
    assert "model is pinned and has" in kiln("list").stderr
    promote(store)
    published(store)


def test_a_rejected_version_is_never_offered_again_until_someone_asks_for_it(store):
    one, first = published(store), held(store)
    kiln("reject", "model", "--version", one.version, expect=2)
    kiln("reject", "model")
    bad = held(store)
    kiln("reject", "model", "--version", bad.version, "--reason", "It speaks\nLatin. \x1b[2J")
    assert [offer(store, entry) for entry in (first, bad)] == ["rejected"] * 2
    assert (served(store), read_index(store).held) == ({"model": one.version}, {})
    last = kiln_json("history")[0]
    assert (last["by"], last["why"]) == (getpass.getuser(), "It speaks Latin. \x1b[2J")
    assert last["rejected"] == {"model": bad.version}
    assert "It speaks Latin. \ufffd" in kiln("history").stdout
    assert "500 characters" in kiln("hold", "model", "--reason", "x" * 501, expect=2).stderr

    kiln("rollback", "model", "--to", bad.version)
    assert (served(store), offer(store, bad)) == ({"model": bad.version}, "published")


def test_gc_keeps_the_last_rejected_version_so_that_it_is_not_built_again(store):
    published(store)
    rejected = []
    for _ in range(2):
        rejected.append(held(store))
        promotion.reject(store, "model", read_index(store).state("model"))
    published(store, "other")
    gone = gc.collect(store, 1, timedelta(minutes=-1), dry_run=False).versions
    assert list(gone) == [rejected[0].prefix]
    assert read_index(store).rejected == {"model": [rejected[1].version]}


def test_show_and_diff_tell_a_bad_version_from_a_good_one(store):
    def answering(words):
        said = {"prompt": "Who?", "max_tokens": 9, "key": "", "loops": False}
        return {"answers": [said | {"answer": words}]}

    good = published(store, system_message="Answer in English.", checks=answering("Austen."))
    assert "no earlier version" in kiln("diff", "model", expect=2).stderr
    bad = held(store, system_message="Answer in Latin.", checks=answering("\n"), warnings=["Hm."])
    assert "System message: Answer in English." in kiln("show", "model").stdout
    assert kiln_json("show", "model", bad.version)["facts"]["Warnings"] == {"Warnings": "Hm."}
    differences = kiln_json("diff", "model")
    assert [tuple(line.values())[1:] for line in differences["lines"][1:]] == [
        ("System message", "Answer in English.", "Answer in Latin."),
        ("Warnings", None, "Hm."),
        ("Who?", "Austen.", "(an empty answer)"),
    ]
    promote(store)
    assert kiln_json("diff", "model") == differences
    back = kiln("diff", "model", bad.version, good.version).stdout
    assert "- System message: Answer in Latin.\n+ System message: Answer in English." in back
    assert "Context" not in back
    assert back.startswith(f"- {bad.version} (served)\n+ {good.version}\n")

    store.delete([good.prefix + "mlc-chat-config.json"])
    assert "mlc-chat-config.json is gone" in kiln("show", "model", good.version).stdout
    assert "Did you mean" in kiln("show", "modl", expect=2).stderr
    assert "has no version" in kiln("show", "model", "1", expect=2).stderr


def test_the_words_that_differ_are_marked():
    old, new = Line("", "Answer in English.", "Answer in Latin.").pieces()
    assert old == [("Answer in ", False), ("English", True), (".", False)]
    assert [words for words, marked in new if marked] == ["Latin"]


@pytest.mark.parametrize("command", ["history", "history NAME", "rollback", "gc"])
def test_memory_does_not_grow_with_the_history(store, command, capsys):
    first = published(store)
    raw = json.loads(store.read(INDEX).data)
    entry = raw["models"]["model"]
    bulky = entry | {"files": entry["files"] * 30}
    raw["models"] = {f"m{n}": bulky | {"name": f"m{n}"} for n in range(20)}
    run = {
        "history": lambda: inspecting.history(None, store.address),
        "history NAME": lambda: inspecting.history("model", store.address),
        "rollback": lambda: promotion.earlier(store, read_index(store), "model", first.version),
        "gc": lambda: gc.collect(store, 99, timedelta(0), dry_run=True),
    }[command]
    run()  # what it imports is not counted
    peaks = []
    for last in (5, 40):
        for number in range(2, last + 1):
            data = json.dumps(raw | {"generation": number}).encode()
            store.write(history_key(number), data)
        store.write(INDEX, data)
        tracemalloc.start()
        run()
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.3 * peaks[0]
