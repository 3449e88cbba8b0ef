"""Listing files, and writing one so that a failure leaves the old one whole."""

import os
import re
import secrets
import shutil
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from mf_scale.errors import InputError

PathLike = str | os.PathLike[str]


def in_natural_order(paths: Iterable[Path]) -> list[Path]:
    """Numbers in names count as numbers, so part2 comes before part10."""
    return sorted(
        paths, key=lambda path: (re.sub(r"\d+", lambda n: n[0].zfill(20), path.name), path)
    )


def require_writable(path: PathLike) -> None:
    """Refuse a destination before any work is spent on it, and clear abandoned scratch beside it."""
    target = Path(path).resolve()
    if target.exists() and not target.is_file():
        raise InputError(f"cannot write {path}: it is a folder or a device; give a file name.")
    if not target.parent.is_dir():
        raise InputError(f"cannot write {path}: its folder does not exist; create it first.")
    if not os.access(target.parent, os.W_OK):
        raise InputError(f"cannot write {path}: its folder is read-only; choose another.")
    # A rename would ignore the file's permissions, and for root so does `os.access`.
    if target.exists() and not (os.access(target, os.W_OK) and target.stat().st_mode & 0o222):
        raise InputError(
            f"cannot write {path}: it is read-only; choose another name, or make it writable."
        )
    remove_scratch(target.parent)


@contextmanager
def replacing(*paths: PathLike) -> Iterator[list[BinaryIO]]:
    """Yield a scratch file for each path. They take the paths' places only if all are written."""
    targets = [Path(path).resolve() for path in paths]
    try:
        with ExitStack() as stack:
            files = [stack.enter_context(_scratch(target.parent)) for target in targets]
            yield files
            for file in files:
                file.flush()
                os.fsync(file.fileno())
            for file, target in zip(files, targets, strict=True):
                if os.name == "nt":  # Windows cannot rename an open file.
                    file.close()
                if target.exists():
                    shutil.copymode(target, file.name)
                Path(file.name).replace(target)
    except OSError as error:
        name = paths[0] if len(paths) == 1 else Path(paths[0]).parent
        raise OSError(f"could not write {name}, which is unchanged: {error}") from error


def remove_scratch(folder: Path, is_idle: bool = False) -> None:
    """Remove what `replacing` left when its process was killed.

    A live writer holds a lock on its file. `is_idle` says that there is no such writer.
    """
    for path in folder.glob(f".{'[0-9a-f]' * 16}.part"):
        with suppress(OSError):  # It may be gone already, or be another user's.
            if is_idle:
                path.unlink()
                continue
            with path.open("rb+") as file:
                if _lock(file, waits=False):
                    path.unlink()


@contextmanager
def _scratch(folder: Path) -> Iterator[BinaryIO]:
    path = folder / f".{secrets.token_hex(8)}.part"
    try:
        while True:
            with path.open("xb") as file:
                _lock(file, waits=True)
                if path.exists():  # Until it was locked, it looked abandoned.
                    yield file
                    return
    finally:
        path.unlink(missing_ok=True)


def _lock(file: BinaryIO, waits: bool) -> bool:
    """Lock the file until it is closed. False if another has it, or if the system has no locks."""
    with suppress(ImportError, OSError):
        import fcntl

        fcntl.flock(file, fcntl.LOCK_EX | (0 if waits else fcntl.LOCK_NB))
        return True
    return False


def size_on_disk(path: Path) -> int:
    files = path.iterdir() if path.is_dir() else [path]
    return sum(file.stat().st_size for file in files if file.is_file())
