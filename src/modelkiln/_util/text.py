"""Text as people and their editors save it, and figures as people read them."""

import hashlib
import json
import re
from pathlib import Path
from typing import IO, Any

from modelkiln.errors import InputError

LFS_POINTER = b"version https://git-lfs"


class EncodingError(InputError, UnicodeError):
    """Bytes are not Unicode text. The message says where, and how to save them."""


def decode(data: bytes, origin: Path | str = "The text", errors: str = "strict") -> str:
    """UTF-8, UTF-16 or UTF-32 as text, without its byte order mark. `origin` names it in errors."""
    try:
        return data.decode(json.detect_encoding(data), errors)
    except UnicodeDecodeError as error:
        before = error.object[: error.start].decode(error.encoding).removeprefix("\ufeff")
        raise EncodingError(
            f"{origin}:{position(before)}: the byte 0x{error.object[error.start]:02X} "
            f"is not valid {error.encoding.upper()}. Save it with the encoding UTF-8, in an editor "
            "or with `iconv -f ITS_ENCODING -t UTF-8`."
        ) from None


def position(before: str) -> str:
    """The `line:column` of what follows this text, each counted from 1."""
    lines = re.split(r"\r\n?|\n", before)
    return f"{len(lines)}:{len(lines[-1]) + 1}"


def read_text(path: Path, kind: str = "file") -> str:
    """The content of a text file that a person may have saved. `kind` names it in errors."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise InputError(
            f"Cannot read the {kind} {path}: {error.strerror}. Check the path."
        ) from None
    refuse_lfs_pointer(path, data)
    return decode(data, path)


def refuse_lfs_pointer(path: Path, head: bytes) -> None:
    if head.startswith(LFS_POINTER):
        raise InputError(
            f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its folder."
        )


def read_json(path: Path) -> dict[str, Any]:
    """The object in one of a model's own JSON files."""
    content = read_text(path)
    try:
        value = json.loads(content)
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
