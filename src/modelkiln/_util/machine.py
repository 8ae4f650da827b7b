"""What this machine offers: cores, disk and packages."""

import getpass
import math
import os
import shutil
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path

from modelkiln._util.text import size
from modelkiln.errors import KilnError


def cpu_quota(cgroup: Path = Path("/sys/fs/cgroup")) -> int | None:
    """The container's CPU limit in whole cores, under cgroup v2 or v1."""
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        try:
            quota, period = " ".join((cgroup / name).read_text() for name in names).split()
        except (OSError, ValueError):
            continue
        return math.ceil(int(quota) / int(period)) if quota.isdigit() else None
    return None


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0))
    return min(cores, cpu_quota() or cores)


def usable_memory(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """The machine's bytes, or the container's limit under cgroup v2 or v1."""
    files = (cgroup / name for name in ("memory.max", "memory/memory.limit_in_bytes"))
    limits = [file.read_text().strip() for file in files if file.exists()]
    whole = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return min([whole, *(int(limit) for limit in limits if limit.isdigit())])


def require_disk(path: Path, needed: int, advice: str) -> None:
    folder = next(p for p in (path.absolute(), *path.absolute().parents) if p.exists())
    free = shutil.disk_usage(folder).free
    if free < needed:
        raise KilnError(f"{path} needs {size(needed)} of disk, and has {size(free)} free. {advice}")


@contextmanager
def scratch_folder(root: Path | None, needed: int = 0) -> Iterator[Path]:
    """A new folder with room for `needed` bytes, removed afterwards. `root` is KILN_SCRATCH."""
    root = (root or Path(tempfile.gettempdir())).absolute()
    require_disk(root, needed, "Free some, or point KILN_SCRATCH at a larger disk.")
    root.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="kiln-", dir=root, ignore_cleanup_errors=True) as name:
        yield Path(name)


def folder_for(owner: object, root: Path | None = None) -> Path:
    """A new folder that lasts as long as `owner`."""
    if root:
        root.mkdir(parents=True, exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix="kiln-", dir=root)).absolute()
    weakref.finalize(owner, shutil.rmtree, folder, ignore_errors=True)
    return folder


def installed_version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def user_name() -> str:
    """Who is at this shell."""
    try:
        return os.environ.get("SUDO_USER") or getpass.getuser()
    except (KeyError, OSError):  # a container's user often has no name
        return f"user {os.getuid()}"
