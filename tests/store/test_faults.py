"""Faults between us and a real MinIO, and in a folder. Each ends in recovery or a named cause."""

import errno
import itertools
import os
import shutil
from datetime import timedelta

import pytest

import modelkiln
from modelkiln.client.verify import verify_folder
from modelkiln.errors import StoreAccessError, StoreError
from modelkiln.store import builds, gc, promotion, releases
from modelkiln.store.index import read_index
from modelkiln.store.reports import DIGEST, read_reports, report_key
from modelkiln.store.writer import update
from support import kiln, open_store, servers, task, write_manifest
from support.delivery import finish, plan
from support.devices import device
from support.parties import parties
from support.versions import offer, published, served, uploaded


@pytest.fixture
def proxy(bucket, minio, monkeypatch):
    with servers.Proxy(minio) as server:
        server.store = open_store(bucket, {"AWS_ENDPOINT_URL": server.url, "AWS_MAX_ATTEMPTS": "3"})
        monkeypatch.setattr(
            "botocore.retries.standard.ExponentialBackoff.delay_amount", lambda *_: 0
        )
        yield server


def once(applies, fault):
    """Does `fault` to the first request that it applies to."""
    pending = [True]

    def handle(request, forward):
        return (
            fault(request, forward) if applies(request) and pending and pending.pop() else forward()
        )

    handle.pending = pending
    return handle


def is_commit(request):
    return "If-Match" in request.headers or "If-None-Match" in request.headers


def test_503s_are_retried_and_lasting_ones_are_named(proxy):
    counter = itertools.count()
    proxy.fault = lambda _, forward: (
        servers.s3_error(503, "SlowDown") if next(counter) % 3 < 2 else forward()
    )
    entry = published(proxy.store)
    assert served(proxy.store) == {"model": entry.version}
    proxy.fault = lambda *_: servers.s3_error(503, "SlowDown")
    with pytest.raises(StoreError, match="S3 answered SlowDown") as caught:
        read_index(proxy.store)
    assert caught.value.exit_code == 1


@pytest.mark.parametrize("overtaken", [False, True])
def test_a_commit_whose_reply_was_lost_is_recognised(proxy, bucket, overtaken):
    published(proxy.store, "first")
    entry = uploaded(proxy.store)

    def lose_the_reply(_, forward):
        forward()
        if overtaken:
            published(open_store(bucket), "rival")

    proxy.fault = once(is_commit, lose_the_reply)
    result = update(
        proxy.store, lambda index: releases.offer(proxy.store, index, entry, hold=False), "test"
    )
    assert (result.changed, result.index.generation, proxy.fault.pending) == (True, 2, [])
    assert read_index(proxy.store).generation == 2 + overtaken

    proxy.fault = once(is_commit, lambda _, forward: forward() and None)
    assert builds.commit_build(proxy.store, entry, None).version == entry.version


def test_a_commit_that_never_arrives_is_an_error(proxy):
    entry = uploaded(proxy.store)
    proxy.fault = lambda request, forward: None if is_commit(request) else forward()
    with pytest.raises(StoreError, match=r"The connection for .*index\.json failed"):
        offer(proxy.store, entry)


@pytest.mark.parametrize("name", ["index.json", "params_shard_0.bin"])
def test_a_dropped_connection_is_resumed(proxy, bucket, tmp_path, monkeypatch, name):
    published(proxy.store, size=5_000_000)

    def cut(_, forward):
        status, headers, body = forward()
        return status, headers, body[: len(body) // 2]

    proxy.fault = once(lambda request: request.path.endswith(name), cut)
    monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.url)
    assert verify_folder(modelkiln.pull("model", store=bucket, output=tmp_path / "out").folder) == (
        3,
        [],
    )
    assert not proxy.fault.pending


def test_a_byte_flipped_on_the_way_is_caught_in_both_directions(
    proxy, bucket, tmp_path, monkeypatch
):
    def flip_upload(request, forward):
        request.body = b"?" + request.body[1:]
        return forward()

    (tmp_path / "file").write_bytes(b"weights")
    proxy.fault = flip_upload
    with pytest.raises(StoreError, match="BadDigest"):
        proxy.store.upload(tmp_path / "file", "models/a/1/file")
    assert not list(open_store(bucket).scan("models/"))

    published(open_store(bucket))
    proxy.fault = once(
        lambda r: r.path.endswith("config.json"), lambda _, forward: (*forward()[:2], b"{]")
    )
    monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.url)
    assert (
        modelkiln.pull("model", store=bucket, output=tmp_path / "out").folder / "config.json"
    ).read_bytes() == b"{}"
    assert not proxy.fault.pending


def test_a_full_disk_is_named_and_leaves_nothing(proxy, folder_store, tmp_path, monkeypatch):
    def fill(source, target):
        target.write_bytes(b"half")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    (tmp_path / "file").write_bytes(b"weights")
    monkeypatch.setattr(shutil, "copyfile", fill)
    proxy.fault = lambda *_: servers.s3_error(507, "XMinioStorageFull")
    for store in (folder_store, proxy.store):
        with pytest.raises(StoreError, match="Free some space"):
            store.upload(tmp_path / "file", "models/a/1/file")
    assert not [path for path in folder_store.root.rglob("*") if path.is_file()]


def test_wrong_credentials_and_a_missing_bucket_are_named_and_not_retried(bucket):
    wrong = kiln("list", "--store", bucket, expect=2, AWS_SECRET_ACCESS_KEY="wrong-secret").stderr
    assert "The credentials are wrong" in wrong
    assert "wrong-secret" not in wrong
    assert (
        "The bucket does not exist"
        in kiln("list", "--store", "s3://absent-bucket", expect=2).stderr
    )


def test_each_shipped_policy_allows_its_work_and_no_more(bucket, minio, tmp_path, monkeypatch):
    admin = open_store(bucket)
    become = parties(admin, minio, tmp_path, monkeypatch)
    for template in ("LM", "gpt2"):
        path = write_manifest(tmp_path, task(conv_template=template))
        airflow = become("airflow")
        planned = plan(path, airflow)
        builder = become("builder")
        assert [outcome.result for outcome in finish(path, airflow, planned).outcomes] == ["built"]
    consumer = become("consumer")
    modelkiln.pull("tiny-q4f16_1-MLC", store=bucket, output=tmp_path / "out")
    own = become("device")
    one = device(tmp_path / "models", f"device-{admin.bucket}", "tiny-q4f16_1-MLC")
    assert (one.sync(own, own).troubles, list(read_reports(airflow).devices)) == ([], [one.id])
    with pytest.raises(StoreAccessError, match="AccessDenied"):
        own.read(report_key(one.id))
    for store, key in (
        (own, "reports/another.json"),
        (own, "fleet.json"),
        (consumer, f"reports/consumer-{admin.bucket}.json"),
        (builder, "index.json"),
        (airflow, "models/a/1/x.so"),
        (consumer, "builds/a/b.json"),
    ):
        with pytest.raises(StoreAccessError, match="AccessDenied"):
            store.write(key, b"{}")
    operator = become("operator")
    for store in (airflow, operator):
        store.write(DIGEST, b"{}")
    kiln("fleet", "--store", bucket, "--forget", one.id)
    promotion.rollback(operator, "tiny-q4f16_1-MLC", None)
    abandoned = uploaded(admin)
    assert (
        abandoned.prefix in gc.collect(operator, 1, timedelta(minutes=-1), dry_run=False).versions
    )
