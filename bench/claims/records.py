"""A study's rows, kept as JSON."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pandas as pd

Row = dict[str, Any]


def write(path: Path, rows: Iterable[Row]) -> None:
    """The file is whole after every row, so a study that is cut short can still be drawn."""
    lines, draft = [], path.with_suffix(".draft")
    for row in rows:
        lines.append(json.dumps(row))
        draft.write_text("[\n" + ",\n".join(lines) + "\n]\n")
        draft.replace(path)


def read(path: Path) -> pd.DataFrame:
    return pd.DataFrame(json.loads(path.read_text()))
