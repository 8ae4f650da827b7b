import shutil

import pytest

from modelkiln.store.index import read_index
from support import kiln, open_store
from support.devices import device, held, roll_out, running
from support.versions import key_pair, published
from support.web import Web


@pytest.fixture
def public(tmp_path, bucket, monkeypatch):
    private, public = key_pair(tmp_path, "key")
    monkeypatch.setenv("KILN_SIGNING_KEY", str(private))
    monkeypatch.setenv("KILN_STORE", bucket)
    return public


def test_a_site_follows_its_exports_and_refuses_an_old_one(public, tmp_path):
    store, stick = open_store(None), tmp_path / "stick"
    first, _, _ = published(store), published(store, "other"), held(store, "other")
    kiln("export", "model", "--output", stick)
    assert list(read_index(open_store(stick), public).models) == ["model"]
    assert "All 3 files" in kiln("verify", "--store", stick, "--public-key", public).stdout
    one, canary = device(tmp_path / "one"), device(tmp_path / "canary", "canary")
    one.public_key = canary.public_key = public
    one.sync(open_store(stick))
    assert running(one) == first.version

    old = shutil.copytree(stick, tmp_path / "old")
    (stick / "models" / "model" / ".DS_Store").touch()
    second, third = published(store), held(store)
    roll_out(store, third, canaries=["canary"])
    kiln("export", "model", "--output", stick)
    assert {path.name for path in stick.glob("models/*/2*")} == {second.version, third.version}
    for each in (one, canary):
        each.sync(open_store(stick))
        assert "stale mirror" in str(each.sync(open_store(old)).troubles)
    assert (running(one), running(canary)) == (second.version, third.version)


def test_it_signs_nothing_altered_drops_no_signature_and_overwrites_no_store(public, tmp_path):
    def refusal(name="model", output=tmp_path / "stick", **environment):
        return kiln("export", name, "--output", output, expect=2, **environment).stderr

    published(store := open_store(None))
    published(other := open_store(tmp_path / "other"))
    assert "Did you mean" in refusal("modle")
    assert "Set KILN_SIGNING_KEY" in refusal(KILN_SIGNING_KEY="")
    assert "holds other files" in refusal(output=other.root)
    for each in (store, other):
        each.write("index.json", each.read("index.json").data.replace(b'"LM"', b'"ML"'))
    assert "was altered" in refusal()
    with Web(other.root) as web:
        assert "was altered" in refusal(KILN_STORE=web.url)
    assert not (tmp_path / "stick").exists()


def test_an_export_with_no_key_says_that_it_is_not_signed(folder_store, tmp_path):
    published(folder_store)
    done = kiln("export", "model", "--store", folder_store.address, "--output", tmp_path / "stick")
    assert "it is not signed" in done.stderr
