"""Listing files, and writing one so that a failure leaves the old one whole."""

import os
import re
import secrets
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from mf_scale.errors import InputError

PathLike = str | os.PathLike[str]


def in_natural_order(paths: Iterable[Path]) -> list[Path]:
    """Numbers in names count as numbers, so part2 comes before part10."""
    return sorted(
        paths, key=lambda path: (re.sub(r"\d+", lambda n: n[0].zfill(20), path.name), path)
    )


def require_writable(path: PathLike) -> None:
    """Refuse a destination before any work is spent on what would go there."""
    target = Path(path).resolve()
    if target.exists() and not target.is_file():
        raise InputError(f"cannot write {path}: it is a folder or a device; give a file name.")
    if not target.parent.is_dir():
        raise InputError(f"cannot write {path}: its folder does not exist; create it first.")
    if not os.access(target.parent, os.W_OK):
        raise InputError(f"cannot write {path}: its folder is read-only; choose another.")


@contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """Yield a scratch path, which takes the place of `path` only if the block succeeds."""
    require_writable(path)
    target = Path(path).resolve()
    scratch = target.with_name(f".{secrets.token_hex(8)}.part")
    try:
        scratch.touch()
        mode = (target if target.exists() else scratch).stat().st_mode
        yield scratch
        with scratch.open("rb+") as written:
            os.fsync(written.fileno())
        scratch.chmod(mode)
        scratch.replace(target)
    finally:
        scratch.unlink(missing_ok=True)


def remove_scratch(folder: Path) -> None:
    """What `replacing` leaves behind when its process is killed."""
    for path in folder.glob(f".{'[0-9a-f]' * 16}.part"):
        path.unlink(missing_ok=True)


def stamp(path: PathLike) -> str:
    """Changes whenever the file does, or one in the folder."""
    files = sorted(Path(path).iterdir()) if Path(path).is_dir() else [Path(path)]
    found = [(file.name, file.stat()) for file in files if file.is_file()]
    return " ".join(f"{name}:{each.st_size}:{each.st_ctime_ns}" for name, each in found)


def size_on_disk(path: Path) -> int:
    files = path.iterdir() if path.is_dir() else [path]
    return sum(file.stat().st_size for file in files if file.is_file())
