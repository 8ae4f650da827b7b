import json

import pytest

from modelkiln.errors import InputError, KilnError
from modelkiln.source import open_source
from support.models import write_model

WEIGHTS = "model.safetensors"


@pytest.fixture
def pushed(hub, tmp_path):
    hub.push("org/model", write_model(tmp_path / "source"))
    return tmp_path / "source"


def fetched(name):
    return open_source("HF://org/model").fetch([name]) / name


@pytest.mark.parametrize("name", [WEIGHTS, "config.json"])
def test_a_download_with_wrong_bytes_fails_and_leaves_the_cache(hub, pushed, tmp_path, name):
    files = hub.commits["org/model", hub.heads["org/model"]]
    good, digest = files[name]
    files[name] = (good[:-8] + bytes(8), digest)
    with pytest.raises(
        KilnError, match=f"{name} of org/model arrived with another digest"
    ) as raised:
        fetched(name)
    assert not isinstance(raised.value, InputError), "another try may mend it"
    assert not [*(tmp_path / "hf").rglob(digest), *(tmp_path / "hf").rglob(name)]
    files[name] = (good, digest)
    assert fetched(name).read_bytes() == good


def test_a_small_file_is_held_to_its_id_in_git(hub, pushed):
    def listing(blob_id):
        file = {"rfilename": "config.json", "blobId": blob_id}
        info = {"id": "org/model", "sha": hub.heads["org/model"], "siblings": [file]}
        return lambda r: (200, {}, json.dumps(info).encode()) if "/api/" in r.path else None

    (pushed / "config.json").write_text("")
    hub.push("org/model", pushed)
    hub.fault = listing("e69de29bb2d1d6434b8b29ae775ad8c2e48c5391")  # Git's empty file
    assert fetched("config.json").exists()
    hub.fault = listing("0" * 40)
    with pytest.raises(KilnError, match="another digest"):
        fetched("config.json")


def test_a_file_that_went_bad_in_the_cache_is_fetched_again(hub, pushed):
    with fetched(WEIGHTS).open("r+b") as file:
        file.write(bytes(8))
    assert open_source("HF://org/model").preview()
    assert fetched(WEIGHTS).read_bytes() == (pushed / WEIGHTS).read_bytes()
    fetched(WEIGHTS)
    assert hub.downloads.count(WEIGHTS) == 2


@pytest.mark.parametrize("path", ["/api/", WEIGHTS, "config.json"])
@pytest.mark.parametrize("headers", [{"Retry-After": 95}, {"RateLimit": '"api";r=0;t=95'}])
def test_a_429_waits_for_as_long_as_the_hub_says(hub, pushed, monkeypatch, path, headers):
    waited = []
    monkeypatch.setattr("modelkiln.source.hub.time.sleep", waited.append)
    hub.fault = lambda r: (429, headers, b"") if path in r.path and sum(waited) < 95 else None
    assert open_source("HF://org/model").preview()
    assert len(waited) == 1
    assert 95 <= waited[0] <= 96


def test_a_wait_of_hours_is_left_to_the_next_try(hub, pushed):
    hub.fault = lambda _: (429, {"Retry-After": 7200}, b"")
    with pytest.raises(KilnError, match=r"HTTP 429.*in 7200 s"):
        open_source("HF://org/model")
