"""Refuses a spreadsheet's totals, which would otherwise be learned as agents, sets or episodes."""

import re
from functools import partial

import numpy as np

from mf_scale.errors import InputError
from mf_scale.runtime import mapped
from mf_scale.runtime.blocks import spans
from mf_scale.tables.steps.index import StepIndex

_TOTAL = re.compile(r"(?i)\b((grand |sub-?)?totals?|sum|average|mean|all|overall|gesamt|summe)\b:?")
_LOOKS_LIKE = "looks like a total; remove its rows, or rename it if it is none."
_ROUNDING, _BLOCK = 1e-3, 2**16
_FEWEST_POPULATIONS = 10  # With fewer, a sum may match by chance.


def require_no_total_among(agents: list[str]) -> None:
    if (is_total := _are_totals(agents)).any():
        raise InputError(f"the agent {agents[is_total.argmax()]!r} {_LOOKS_LIKE}")


def require_no_totals(
    index: StepIndex, steps: np.ndarray, cells: np.ndarray, measured: dict[int, str]
) -> None:
    """`cells` are the rows of the `steps`, in that order. `measured` names their numeric columns."""
    sizes, is_named = index.sizes[steps], np.zeros(len(steps), bool)
    ends, table = sizes.cumsum(), index.tables.agents.name
    for k, encoder in enumerate(index.encoders.values()):
        is_named |= _are_totals(encoder.labels)[index.keys[steps, k].astype(int)]

    def numbers(rows: slice) -> np.ndarray:
        return np.nan_to_num(mapped.read(cells, rows)[:, [*measured]].astype(np.float64))

    def rows_of(k: int | np.integer) -> np.ndarray:
        return numbers(slice(ends[k] - sizes[k], ends[k]))

    if len(named := np.flatnonzero(is_named)):
        part = np.sum([rows_of(k).sum(axis=0) for k in named], axis=0)
        whole = np.sum([numbers(rows).sum(axis=0) for rows in spans(len(cells), _BLOCK)], axis=0)
        if sizes[named].max() == 1 < np.median(sizes) or _is_half(part, whole).any():
            raise InputError(f"in {table}, {index.describe(steps[named[0]])} {_LOOKS_LIKE}")

    # A total in each population may be named only in a column that is not read.
    usable = np.flatnonzero((sizes > 3) & (sizes <= _BLOCK))
    sample = usable[:: len(usable) // (2 * _FEWEST_POPULATIONS) + 1]
    has_total, sums = np.full(len(measured), len(sample) >= _FEWEST_POPULATIONS), []
    for rows in map(rows_of, sample):
        sums.append(rows.sum(axis=0))
        has_total &= _is_half(rows, sums[-1]).any(axis=0) & (np.count_nonzero(rows, axis=0) > 3)
        if not has_total.any():
            return
    if sums and (has_total := has_total & (np.ptp(sums, axis=0) > 0)).any():
        raise InputError(
            f"in {table}, one row of each population, such as {index.describe(steps[sample[0]])}, is "
            f"the total of the others' {[*measured.values()][has_total.argmax()]!r}; remove it."
        )


def _is_half(part: np.ndarray, whole: np.ndarray) -> np.ndarray:
    return abs(2 * part - whole) < _ROUNDING * abs(part)


def _are_totals(labels: list[str]) -> np.ndarray:
    """Flag labels such as "Total", and "North Total" beside "North", but not "Total Recall"."""
    known, found = {"", *labels}, map(partial(_TOTAL.subn, ""), labels)
    return np.array([count > 0 and rest.strip() in known for rest, count in found], bool)
