"""Text as people and their editors save it, and figures as people read them."""

import hashlib
import json
from pathlib import Path
from typing import IO, Any

from modelkiln.errors import InputError

LFS_POINTER = b"version https://git-lfs"
_CODECS = {"utf-8": ["utf_8", "cp1252"], "utf-8-sig": ["utf_8"]}


def decode(data: bytes) -> str:
    """UTF-8, UTF-16 or UTF-32, with or without a byte order mark, or Windows-1252."""
    from charset_normalizer import from_bytes

    # Given no sample, it takes the first that fits. Judging by content would garble tokenizers.
    form = json.detect_encoding(data)
    read = from_bytes(
        data,
        steps=1,
        chunk_size=0,
        cp_isolation=_CODECS.get(form, [form]),
        preemptive_behaviour=False,
    ).best()
    if read is None:
        raise UnicodeError("its bytes are not text")
    return str(read)


def refuse_lfs_pointer(path: Path, head: bytes) -> None:
    if head.startswith(LFS_POINTER):
        raise InputError(
            f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its folder."
        )


def read_json(path: Path) -> dict[str, Any]:
    """One of a model's own JSON files."""
    try:
        data = path.read_bytes()
        refuse_lfs_pointer(path, data)
        value = json.loads(decode(data))
    except OSError as error:
        raise InputError(
            f"Cannot read {path}: {error.strerror}. Check the model's files."
        ) from error
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"{path} is not valid JSON: {error}. Mend it or fetch it again."
        ) from error
    if not isinstance(value, dict):
        raise InputError(f"{path} must hold a JSON object. Mend it or fetch it again.")
    return value


def write_json(path: Path, value: object) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")


def canonical(value: object) -> bytes:
    """JSON with sorted keys and no spaces, so that equal values give equal bytes."""
    return json.dumps(value, sort_keys=True, separators=(",", ":")).encode()


def digest(value: object) -> str:
    return hashlib.sha256(canonical(value)).hexdigest()[:32]


def sha256_of_rest(file: IO[bytes]) -> "hashlib._Hash":
    sha256 = hashlib.sha256()
    while chunk := file.read(2**18):
        sha256.update(chunk)
    return sha256


def file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return sha256_of_rest(file).hexdigest()


def size(count: float) -> str:
    for unit, factor in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= factor:
            return f"{count / factor:.1f} {unit}"
    return f"{count:.0f} B"


def some(items: list[str], limit: int = 10) -> str:
    """The first few items, and how many more there are."""
    more = f" and {len(items) - limit} more" if len(items) > limit else ""
    return ", ".join(items[:limit]) + more


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"
