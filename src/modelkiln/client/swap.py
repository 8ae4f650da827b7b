"""Changes several files of a folder in one step, and leaves the folder itself in place.

Exchanging the folder would empty it for a server that has it open or mounted. So each file that
changes first becomes a link, through `now`, to its old content. Then `now` moves to the new
content, and the links become files again. At every moment the folder holds one whole version.
"""

import shutil
from collections.abc import Callable
from pathlib import Path

from modelkiln._util import disk

WORK = ".kiln-update"
_NOW = Path(WORK, "now")


def incoming(folder: Path) -> Path:
    """The folder in which new files wait for `swap`."""
    return folder / WORK / "new"


def _replace(path: Path, link: Callable[[Path, Path], None], source: Path) -> None:
    fresh = path.parent / WORK / "next"
    fresh.unlink(missing_ok=True)
    link(fresh, source)
    fresh.replace(path)


def settle(folder: Path) -> None:
    """Finish or undo a swap: turn the links back into files, of whichever version `now` has."""
    if not (folder / WORK).is_dir():
        return
    for path in list(folder.iterdir()):
        if path.is_symlink() and path.readlink() == _NOW / path.name:
            if path.exists():
                _replace(path, Path.hardlink_to, folder / _NOW / path.name)
            else:
                path.unlink()
    disk.flush(folder)
    (folder / _NOW).unlink(missing_ok=True)
    shutil.rmtree(folder / WORK / "old", ignore_errors=True)


def swap(folder: Path, arriving: list[str], leaving: list[str]) -> None:
    """Move `arriving` in and `leaving` out: at once, or in order where there are no links (FAT)."""
    old, names = folder / WORK / "old", [*arriving, *leaving]
    try:
        old.mkdir()
        for name in names:
            if (folder / name).exists():
                (old / name).hardlink_to((folder / name).resolve())
        disk.flush(old)
        disk.point(folder / _NOW, old.name)
    except OSError:
        for name in arriving:
            (incoming(folder) / name).replace(folder / name)
        for name in leaving:
            (folder / name).unlink()
        disk.flush(folder)
    else:
        for name in names:
            _replace(folder / name, Path.symlink_to, _NOW / name)
        disk.flush(folder)
        disk.point(folder / _NOW, incoming(folder).name)
        settle(folder)
    shutil.rmtree(folder / WORK)
