"""Finds files that a table lists twice, whose agents would otherwise count twice."""

import hashlib
from collections import Counter
from pathlib import Path

from mf_scale.errors import DataWarning, warn
from mf_scale.tables.formats.part import TablePart


def without_copies(parts: list[TablePart]) -> list[TablePart]:
    """Read a file once. A copy under another name is kept, as it may be another agent's log."""
    kinds = [part.path and (part.path.stat().st_size, part.constants) for part in parts]
    counts, seen, kept = Counter(kinds), dict[object, dict[Path, str]](), []
    for part, kind in zip(parts, kinds, strict=True):
        if part.path and counts[kind] > 1:
            alike = seen.setdefault((kind, _digest(part.path)), {})
            if (path := part.path.resolve()) in alike:
                warn(f"{part.name} is listed twice, and is read only once.", DataWarning)
                continue
            if original := next(iter(alike.values()), None):
                warn(
                    f"{part.name} is a copy of {original}, so those rows count twice; remove it "
                    "unless it describes other agents.",
                    DataWarning,
                )
            alike[path] = part.name
        kept.append(part)
    return kept


def _digest(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()
