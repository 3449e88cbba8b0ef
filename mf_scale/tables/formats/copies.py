"""Finds files that a table lists twice, whose agents would otherwise count twice."""

import hashlib
from collections import Counter
from pathlib import Path

from mf_scale.errors import DataWarning, warn
from mf_scale.tables.formats.part import TablePart


def without_copies(parts: list[TablePart]) -> list[TablePart]:
    kinds = [part.path and (part.path.stat().st_size, part.constants) for part in parts]
    counts, kept = Counter(kinds), dict[object, TablePart]()
    for part, kind in zip(parts, kinds, strict=True):
        key = (kind, _digest(part.path)) if part.path and counts[kind] > 1 else part
        if (first := kept.setdefault(key, part)) is not part:
            cause = "is listed twice" if first.path == part.path else f"is a copy of {first.name}"
            warn(f"{part.name} {cause}, and is read only once.", DataWarning)
    return list(kept.values())


def _digest(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()
