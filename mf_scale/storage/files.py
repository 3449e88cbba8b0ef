"""Listing files, and writing one so that a failure leaves the old one whole."""

import os
import re
import secrets
import shutil
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock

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
                file.close()  # Windows cannot rename an open file.
            for file, target in zip(files, targets, strict=True):
                if target.exists():
                    shutil.copymode(target, file.name)
                Path(file.name).replace(target)
    except OSError as error:
        name = paths[0] if len(paths) == 1 else Path(paths[0]).parent
        raise OSError(f"could not write {name}, which is unchanged: {error}") from error


def remove_scratch(folder: Path) -> None:
    """Remove what `replacing` left when its process was killed. A live writer holds a lock."""
    for path in folder.glob(f".{'[0-9a-f]' * 16}.part"):
        # It may be in use, be another user's, or be on a file system without locks.
        with suppress(OSError, NotImplementedError):
            with FileLock(f"{path}.lock", timeout=0):
                path.unlink(missing_ok=True)
            Path(f"{path}.lock").unlink()


@contextmanager
def _scratch(folder: Path) -> Iterator[BinaryIO]:
    path = folder / f".{secrets.token_hex(8)}.part"
    lock = FileLock(f"{path}.lock")
    try:
        with suppress(OSError, NotImplementedError):  # Not every file system has locks.
            lock.acquire()
        with path.open("xb") as file:
            yield file
    finally:
        path.unlink(missing_ok=True)
        lock.release()
        Path(lock.lock_file).unlink(missing_ok=True)
