"""Pulling through proxies, portals and bad links, all of them on loopback."""

import base64
import functools
import os
import signal
import ssl
import subprocess
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

import modelkiln
from modelkiln.client.verify import verify_folder
from modelkiln.errors import StoreAccessError, StoreError
from support import KILN, kiln, open_store, servers, tool, wait_for
from support.versions import published
from support.web import SHARD, Web


def cut_after(count, reply):
    status, headers, body = reply
    return status, {"Content-Length": len(body)} | headers, body[:count]


def test_http_proxy_and_no_proxy_are_obeyed(folder_store, tmp_path, monkeypatch):
    published(folder_store)
    with Web(folder_store.root) as proxy, Web(tmp_path / "nothing") as origin:
        monkeypatch.setenv("http_proxy", proxy.url)
        monkeypatch.setenv("no_proxy", "")
        monkeypatch.setenv("NO_PROXY", "")
        pulled = modelkiln.pull("model", store=origin.url, output=tmp_path / "out")
        assert (verify_folder(pulled.folder), origin.statuses) == ((3, []), [])
        monkeypatch.setenv("no_proxy", "127.0.0.0/8")
        with pytest.raises(modelkiln.InputError, match=r"has no index\.json"):
            modelkiln.pull("model", store=origin.url, output=tmp_path / "out")


@pytest.mark.parametrize("command", ["pull", "verify"])
def test_ctrl_c_does_not_wait_for_a_stalled_mirror(folder_store, tmp_path, command):
    published(folder_store)
    words = ["model", "--output", tmp_path / "out"] * (command == "pull")
    with Web(folder_store.root) as web:
        web.resume.clear()
        with subprocess.Popen(
            [*KILN, command, *words, "--store", web.url],
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        ) as process:
            try:
                wait_for(lambda: (SHARD, None) in web.asked, "the shard's request")
                process.send_signal(signal.SIGINT)
                assert process.wait(25) == 130, "which is before any request times out"
            finally:
                process.kill()


def test_a_link_that_is_cut_every_100_kb_delivers_the_index_and_the_files(
    store, tmp_path, monkeypatch, request
):
    published(store, size=1_500_000, notes=["x" * 350_000])
    if store.address.startswith("s3:"):
        server, address = servers.Proxy(request.getfixturevalue("minio")), store.address
        server.fault = lambda _, forward: cut_after(100_000, forward())
        monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
    else:
        server = Web(store.root)
        server.fault, address = lambda _, reply: cut_after(100_000, reply), server.url
    with server:
        pulled = modelkiln.pull("model", store=address, output=tmp_path / "out")
    assert verify_folder(pulled.folder) == (3, [])


def test_an_index_that_changes_between_two_pieces_is_read_again(folder_store):
    folder_store.write("index.json", b"a" * 300_000)

    def change(request, reply):
        if "Range" in request.headers:
            folder_store.write("index.json", b"b" * 300_000)
        return cut_after(100_000, reply)

    with Web(folder_store.root) as web:
        web.fault = change
        assert open_store(web.url).read("index.json").data == b"b" * 300_000
        web.fault = lambda _, reply: cut_after(10, reply)
        with pytest.raises(StoreError, match="Check the network"):
            open_store(web.url).read("index.json")


@pytest.mark.parametrize("name", ["index.json", SHARD])
def test_a_login_page_is_called_one_and_costs_nothing_that_was_fetched(
    folder_store, tmp_path, name
):
    entry = published(folder_store)
    (begun := tmp_path / ".out.partial" / SHARD).parent.mkdir()
    begun.write_bytes(folder_store.read(entry.prefix + SHARD).data[:500])
    page = 200, {"Content-Type": "text/html; charset=utf-8"}, b"\n<!DOCTYPE html>" + b"x" * 2000
    with Web(folder_store.root) as web:
        web.fault = lambda request, reply: page if request.path.endswith(name) else reply
        with pytest.raises(StoreAccessError, match="a web page, such as a login page"):
            modelkiln.pull("model", store=web.url, output=tmp_path / "out")
    assert begun.stat().st_size == 500


def test_a_password_in_the_address_is_sent_and_never_shown(folder_store, tmp_path):
    published(folder_store)
    wanted = "Basic " + base64.b64encode("me:hunter/2\u20ac".encode()).decode()
    with Web(folder_store.root) as web:
        web.fault = lambda request, reply: (
            reply if request.headers["Authorization"] == wanted else (401, {}, b"")
        )

        def said(login, expect, name="model", url=web.url):
            address = url.replace("://", f"://{login}@")
            done = kiln("pull", name, "--store", address, "--output", tmp_path / "o", expect=expect)
            assert "hunter" not in done.stdout + done.stderr
            return done.stderr

        assert "Pulled" in said("me:hunter%2F2%E2%82%AC", 0)
        assert "has no model" in said("me:hunter%2F2%E2%82%AC", 2, "other")
        assert "HTTP 401" in said("me:hunter3", 2)
        assert "write / as %2F" in said("me:hunter/2", 2)
        assert "is not a store" in said("me:hunter2", 2, url="ftp://127.0.0.1")
        assert "cannot hold keys" in said("me:hunter/2", 2, url="s3://bucket")
    assert not [p for p in (tmp_path / "o").iterdir() if b"hunter" in p.read_bytes()]


def test_a_plain_https_server_is_trusted_through_the_system_and_asked_by_date(
    folder_store, tmp_path, monkeypatch
):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    words = "req -x509 -newkey ed25519 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    command = [tool("openssl"), *words.split(), "-keyout", key, "-out", certificate]
    subprocess.run(command, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    folder_store.write("index.json", b"one")
    os.utime(folder_store.root / "index.json", (1e9, 1e9))
    handler = functools.partial(SimpleHTTPRequestHandler, directory=folder_store.root)
    for name in ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"):
        monkeypatch.delenv(name, raising=False)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        address = f"https://127.0.0.1:{server.server_port}"
        try:
            with pytest.raises(StoreError, match="CERTIFICATE_VERIFY_FAILED"):
                open_store(address).read("index.json")
            monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
            tag = (store := open_store(address)).read("index.json").tag
            assert store.read_if_changed("index.json", tag) is None
            for data in (b"two", b"three"):  # within one second
                folder_store.write("index.json", data)
                tag = (found := store.read_if_changed("index.json", tag)).tag
                assert found.data == data
        finally:
            server.shutdown()
