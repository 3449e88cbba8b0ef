"""Keeps slow results that do not depend on the library between runs of a benchmark."""

import hashlib
import os
import pickle
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")
FOLDER = Path(__file__).parents[1] / "bench-results" / "cache"


def cached(key: object, sources: Iterable[Path], compute: Callable[[], T]) -> T:
    """`compute()`, or what it gave for this key when the `sources` last read as they do now."""
    digest = hashlib.sha256(repr(key).encode())
    for source in sorted(sources):
        digest.update(source.read_bytes())
    path = FOLDER / f"{digest.hexdigest()[:32]}.pickle"
    if path.exists():
        return pickle.loads(path.read_bytes())
    result = compute()
    FOLDER.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(f".{os.getpid()}")  # Runs may overlap, or be interrupted.
    draft.write_bytes(pickle.dumps(result))
    draft.replace(path)
    return result
