"""Made-up versions, for testing the store and the client alone. They need no extra."""

import hashlib
import json
import os
import subprocess

from modelkiln.store import promotion, releases
from modelkiln.store.gate import Gate
from modelkiln.store.index import read_index
from modelkiln.store.records import Entry, new_version, now
from modelkiln.store.writer import update
from support import CPU, tool


def made_up(name, files, *, manifest="models", generation=0, targets=(CPU,), **fields):
    version = new_version()
    runtime = {"package": "apache-tvm", "version": "0.26.0"}
    record = {
        "name": name,
        "version": version,
        "prefix": f"models/{name}/{version}/",
        "key": version,
        "built_at": now(),
        "model_id": name,
        "source": {
            "model": f"HF://org/{name}",
            "commit": "0" * 40,
            "license": None,
            "model_type": "llama",
        },
        "quantization": "q4f16_1",
        "conv_template": "LM",
        "limits": {"context_window_size": 512, "prefill_chunk_size": 512},
        "compat_hash": None,
        "memory": None,
        "weights": {"key": version, "converter": "modelkiln 1", "commit": "0" * 40},
        "libraries": [
            {"target": t, "path": f"{t}.so", "key": t, "compiler": "tvm", "runtime": runtime}
            for t in targets
        ],
        "checks": {},
        "tools": {},
        "files": [
            {"path": p, "size": len(d), "sha256": hashlib.sha256(d).hexdigest()}
            for p, d in files.items()
        ],
        "manifest": manifest,
        "planned_from": generation,
        "planned_at": now(),
    }
    return Entry.model_validate(record | fields)


def uploaded(store, name="model", size=1000, targets=(CPU,), system_message=None, **fields):
    """A version whose files are in the store, planned from the present index."""
    files = {"params_shard_0.bin": os.urandom(size), "config.json": b"{}"} | {
        f"{t}.so": t.encode() for t in targets
    }
    if system_message:
        config = {"conv_template": {"system_message": system_message}}
        files["mlc-chat-config.json"] = json.dumps(config).encode()
    entry = made_up(name, files, generation=read_index(store).generation, targets=targets, **fields)
    for path, data in files.items():
        store.write(entry.prefix + path, data)
    return entry


def offer(store, entry, hold=False):
    verdicts = []
    update(
        store, lambda index: verdicts.append(releases.offer(store, index, entry, hold=hold)), "test"
    )
    return verdicts[-1]


def published(store, name="model", **options):
    entry = uploaded(store, name, **options)
    assert offer(store, entry) == "published"
    return entry


def promote(store, name="model", **gate):
    promotion.promote(store, promotion.waiting(read_index(store), [name]), gate=Gate(**gate))


class Interrupted:
    """A store at whose nth operation something else happens first."""

    def __init__(self, store, at, action):
        self.store, self.left, self.action = store, at, action

    def __getattr__(self, name):
        if name != "address":
            self.left -= 1
            if self.left == 0:
                self.action()
        return getattr(self.store, name)


def key_pair(folder, name):
    private, public = folder / f"{name}.pem", folder / f"{name}.pub"
    subprocess.run(
        [tool("openssl"), "genpkey", "-algorithm", "ed25519", "-out", private], check=True
    )
    subprocess.run([tool("openssl"), "pkey", "-in", private, "-pubout", "-out", public], check=True)
    return private, public


def served(store):
    return {name: entry.version for name, entry in read_index(store).models.items()}
