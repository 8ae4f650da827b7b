"""`kiln doctor --as`, against MinIO with the shipped policies."""

from datetime import timedelta
from typing import get_args

import pytest

from modelkiln.doctor import rights
from modelkiln.doctor.findings import FINDINGS, Finding, within
from modelkiln.pipeline.pod import REPLY_BYTES
from modelkiln.store import gc
from support import kiln, kiln_json, open_store, servers
from support.parties import parties
from support.versions import published


def faults(store, party, name="default"):
    return {f.subject: f.detail for f in rights.examine(store, party, name) if f.state != "ok"}


def test_each_party_passes_with_its_own_policy_and_is_told_what_another_lacks(
    bucket, minio, tmp_path, monkeypatch
):
    admin = open_store(bucket)
    published(admin)
    before = set(admin.scan(""))
    # MinIO lists those of its other buckets too.
    uploads = admin.client.list_multipart_uploads(Bucket=admin.bucket).get("Uploads")
    assert list(faults(admin, "builder")) == ["other rights"]
    become = parties(admin, minio, tmp_path, monkeypatch)
    for party in get_args(rights.Party):
        assert faults(become(party), party, f"{party}-{admin.bucket}") == {}, party
    assert (
        "may not write reports/other.json" in faults(become("device"), "device", "other")["writing"]
    )
    assert list(faults(become("airflow"), "operator")) == ["deleting"]
    wrong = faults(become("builder"), "airflow")
    assert "index.json, history/, leases/, status/, fleet.json. In S3" in wrong["writing"]
    found = kiln_json("doctor", "--as", "Operator", "--store", bucket, expect=1)
    assert [finding["state"] for finding in found] == ["ok", "problem", "problem"]

    after = set(admin.scan(""))
    assert before <= after
    assert all("doctor" in item.key for item in after - before)
    assert admin.client.list_multipart_uploads(Bucket=admin.bucket).get("Uploads") == uploads
    gc.collect(admin, 1, timedelta(minutes=-1), dry_run=False)
    kiln("verify", "--store", bucket, **servers.S3_KEYS)


@pytest.mark.parametrize("header", ["If-None-Match", "If-Match"])
def test_a_server_that_ignores_a_condition_is_found_and_its_index_is_untouched(
    bucket, minio, header
):
    published(open_store(bucket))
    index = open_store(bucket).read("index.json")
    with servers.Proxy(minio) as proxy:
        store = open_store(bucket, {"AWS_ENDPOINT_URL": proxy.url})

        def ignore(request, forward):
            return (200, {}, b"") if header in request.headers else forward()

        proxy.fault = ignore
        assert f"ignores {header} on" in faults(store, "airflow")["conditional writes"]
    assert open_store(bucket).read("index.json") == index


def test_a_pods_reply_keeps_every_problem_within_what_kubernetes_keeps():
    found = [
        Finding(subject=f"HF://org/m{n}", state="problem", detail="é" * 300) for n in range(30)
    ]
    reply = within(found, REPLY_BYTES)
    assert len(reply) <= REPLY_BYTES
    assert [f.subject for f in FINDINGS.validate_json(reply)] == [f.subject for f in found]
    assert len(within(found * 20, REPLY_BYTES)) <= REPLY_BYTES


def test_it_takes_a_manifest_or_a_party():
    assert "Give a manifest, or else --as" in kiln("doctor", expect=2).stderr
    assert "Did you mean 'consumer'?" in kiln("doctor", "--as", "consumr", expect=2).stderr
