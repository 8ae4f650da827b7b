"""Tells apart builds of mlc-llm that share a version. It also runs alone, in their interpreter."""

import hashlib
from importlib import util
from pathlib import Path


def sources_digest() -> str:
    """A digest of mlc-llm's and TVM's Python, which all the wheels of one commit share."""
    sha256 = hashlib.sha256()
    for package in ("mlc_llm", "tvm"):
        spec = util.find_spec(package)
        for folder in map(Path, (spec and spec.submodule_search_locations) or ()):
            for path in sorted(folder.rglob("*.py")):
                name = path.relative_to(folder.parent)
                if "version" not in path.name and "3rdparty" not in name.parts:
                    sha256.update(b"%s\0%s\0" % (bytes(name), path.read_bytes()))
    return sha256.hexdigest()[:16]
