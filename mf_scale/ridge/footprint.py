"""The memory that a regression cannot do without."""

from typing import NamedTuple

from mf_scale.ridge.basis import candidate_count
from mf_scale.ridge.pivoting import most_pivots
from mf_scale.ridge.solvers.base import Method
from mf_scale.ridge.solvers.krylov import REMEMBERED
from mf_scale.runtime.memory import Budget


class Size(NamedTuple):
    """What a regression's memory depends on.

    Attributes:
        width: the number of coordinates in the kernel's input.
        history: how many numbers the caller keeps for each row between solves.
        setup: bytes that the caller needs before the solver starts, and then frees.
        besides: bytes that the caller needs while the solver holds its own.
        lazily: if the points are `LazyPairs`, how many numbers the caller holds for each row.
    """

    rows: int
    width: int = 1
    classes: int = 1
    has_queries: bool = False
    history: int = 0
    setup: int = 0
    besides: int = 0
    targets: int = 1
    lazily: int = 0


def needed_bytes(size: Size, method: Method, centres: int, ranks: int) -> int:
    """On each of so many `ranks`."""
    # The points are held twice, because a backend makes its own copy.
    numbers = 2 * size.width + 6 + 10 * size.targets
    if method is Method.CG:
        numbers += 4 * REMEMBERED
    if size.has_queries:
        numbers += size.width + 7 * size.classes + size.history + 8
    # Each rank also holds every row's labels and points, and its history while that is saved.
    shared = 17 + 3 * size.width + size.history if ranks > 1 else 0
    for_rows = 8 * size.rows * numbers // ranks + 8 * size.rows * shared
    if method is Method.NYSTROM:
        for_rows = 8 * size.rows * size.lazily or for_rows
        for_solver = 8 * centres * max(candidate_count(size.rows, centres), 5 * centres)
    else:
        columns = size.rows if method is Method.DIRECT else most_pivots(size.rows)
        for_solver = 8 * size.rows * columns // ranks
    return for_rows + max(for_solver + size.besides, size.setup)


def require_memory(budget: Budget, size: Size, method: Method, centres: int, ranks: int) -> None:
    """Refuse a fit that is too large, and name the first cheaper one that is not."""
    few = min(256, size.rows)
    cheaper = {
        "solver='nystrom'": (size, centres),
        "solver='nystrom' and centers=256": (size, few),
        "solver='nystrom', centers=256 and rank=16": (size._replace(width=16), few),
    }
    fitting = (
        name
        for name, (smaller, count) in cheaper.items()
        if needed_bytes(smaller, Method.NYSTROM, count, ranks) <= budget.plannable
    )
    purpose = f"solver='{method}' on {size.rows:,} rows of up to {size.width:,} coordinates"
    remedy = "use " + next(fitting, "fewer rows or features")
    budget.require(needed_bytes(size, method, centres, ranks), purpose, remedy)
