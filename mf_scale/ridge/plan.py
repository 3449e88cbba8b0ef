"""Choosing the solver from size and device type, and planning its memory."""

import math
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from mf_scale.backends.products.choose import BACKEND_NAMES, require_backend
from mf_scale.embedding.options import EmbeddingOptions
from mf_scale.errors import InputError
from mf_scale.fqi.anderson import DEPTH
from mf_scale.ridge.basis import Centres, candidate_count
from mf_scale.ridge.pivoting import most_pivots
from mf_scale.ridge.solvers import recycling as trail
from mf_scale.ridge.solvers.base import Solver
from mf_scale.ridge.solvers.cg import ConjugateGradients
from mf_scale.ridge.solvers.direct import Direct
from mf_scale.ridge.solvers.krylov import REMEMBERED
from mf_scale.ridge.solvers.nystrom import IterativeNystrom, Nystrom
from mf_scale.ridge.uncertainty import MOST_CENTRES
from mf_scale.runtime.devices import CPU, float32_products_are_safe
from mf_scale.runtime.mapped import require_disk
from mf_scale.runtime.memory import Budget
from mf_scale.runtime.options import is_auto, one_of, whole_number

_EXACT_ON_CPU, _EXACT_ON_GPU = 4_000, 200_000  # Beyond so many rows, "auto" takes centres.
_DIRECT_AT_MOST = 40_000
_CENTRES_ON_CPU, _CENTRES_ON_GPU = Centres(512, 2048), Centres(1024, 4096)
_MOST_CENTRES, _MOST_FACTORED = 2**15, 2**13
_FLOAT32_FROM = 2**23  # Entries. A smaller block gains too little from being rounded.
# Below this tol, this solver tolerance or this ridge over the kernel's diagonal, rounding would show.
_FLOAT32_TOL, _FLOAT32_TOLERANCE, _FLOAT32_RIDGE = 1e-3, 5e-7, 5e-7


class Size(NamedTuple):
    """What a regression's memory depends on. `width` is that of the kernel's input."""

    rows: int
    width: int
    actions: int = 1
    has_queries: bool = False
    features: int = 0


class Storage(NamedTuple):
    """The first `rows` rows of a kernel block are kept, in `dtype`."""

    dtype: torch.dtype
    rows: int


@dataclass(frozen=True)
class SolverPlan:
    """`backend` may still be "auto", since the choice depends on the tuned kernel.

    Attributes:
        dtype: of lazy kernel products.
        may_round: whether large stored blocks may be float32.
        held: bytes of the budget that the batch itself takes.
        recycles: whether Nystrom mixes earlier solves where it can. Plain steps repeat themselves.
        ranks: how many processes share the rows. The budget is each one's.
    """

    solver: str
    centres: Centres
    backend: str
    dtype: torch.dtype
    may_round: bool
    budget: Budget
    seed: int
    held: float = 0
    recycles: bool = False
    ranks: int = 1
    dtype_was_named: bool = False

    @classmethod
    def plan(
        cls,
        options: EmbeddingOptions,
        size: Size,
        ranks: int = 1,
        *,
        solver: Any,
        centers: Any,
        backend: Any,
        tol: Any = "auto",
        iterations: Any = "auto",
        **_: Any,
    ) -> "SolverPlan":
        """Decide from size and device type alone, and refuse now what would not fit later."""
        solver = one_of("solver", solver, ("auto", "direct", "nystrom", "cg"))
        backend = one_of("backend", backend, BACKEND_NAMES)
        dtype, budget, rows = options.dtype, options.budget, size.rows
        on_cpu = budget.device.type == "cpu"
        centres = _parse_centres(centers, rows, on_cpu)
        if solver == "auto":
            solver = "direct" if on_cpu and backend == "auto" else "cg"
            if not is_auto(centers) or rows > (_EXACT_ON_CPU if on_cpu else _EXACT_ON_GPU):
                solver = "nystrom"
        if solver == "direct" and backend == "auto":
            backend = "torch"  # Too few lazy products are left to repay compiling KeOps.
        require_backend(backend, budget.device)
        if solver == "direct" and rows > _DIRECT_AT_MOST:
            raise InputError(
                f"solver='direct' takes at most {_DIRECT_AT_MOST:,} rows, and there are {rows:,}; "
                "use solver='nystrom' or solver='cg'."
            )
        may_round = dtype != torch.float64 and (is_auto(tol) or tol >= _FLOAT32_TOL)
        # Whitening the centres magnifies a product's rounding error up to a million times.
        if solver != "cg" or (dtype is None and on_cpu):
            dtype = torch.float64
        engine = cls(
            solver, centres, backend, dtype or torch.float32, may_round, budget, options.seed
        )
        engine = replace(
            engine,
            recycles=solver == "nystrom" and not is_auto(iterations),
            ranks=1 if solver == "direct" or rows < ranks else ranks,
            dtype_was_named=options.dtype is not None,
        )
        engine._require(size)
        return engine

    def holding(self, embeddings: int, size: Size) -> tuple["SolverPlan", Path | None]:
        """With room for so many bytes of embeddings, or else a folder for them to go to."""
        if embeddings <= min(self.budget.size / 2, self.budget.plannable - self.needs(size)):
            return replace(self, held=embeddings), None
        folder = Path(tempfile.gettempdir())
        require_disk(folder, embeddings, "set TMPDIR to another folder, or raise memory=")
        return self, folder

    def for_tuning(self, rows: int) -> "SolverPlan":
        """For Bellman steps on a sample, whatever solver the fit itself will use."""
        solver = "direct" if rows <= 2 * MOST_CENTRES else "nystrom"
        centres = Centres(MOST_CENTRES, MOST_CENTRES)  # Pessimism needs these anyway.
        return replace(
            self,
            solver=solver,
            centres=centres,
            backend="torch",
            dtype=torch.float64,
            recycles=False,
            ranks=1,
        )

    def _require(self, size: Size) -> None:
        few = replace(self, solver="nystrom", centres=_parse_centres(256, size.rows, True))
        nystrom = "solver='nystrom'"
        cheaper = {
            nystrom: replace(self, solver="nystrom").needs(size),
            f"{nystrom} and centers=256": few.needs(size),
            f"{nystrom}, centers=256 and rank=16": few.needs(size._replace(width=16)),
        }
        fitting = (name for name, needs in cheaper.items() if needs <= self.budget.plannable)
        remedy = "use " + next(fitting, "fewer rows or features")
        purpose = (
            f"solver={self.solver!r} on {size.rows:,} rows of up to {size.width:,} coordinates"
        )
        self.budget.require(self.needs(size), purpose, remedy)

    def needs(self, size: Size) -> int:
        """The bytes that a fit cannot do without."""
        # The tuner's sample and the noise's factor, in three copies. They go before the solver starts.
        heights = min(size.rows, 4096), min(32 * size.rows, size.features)
        samples = 3 * 8 * sum(min(height * size.features, 2**23) for height in heights)
        return self._row_bytes(size) + max(self._solver_bytes(size.rows), samples)

    def rounding_for(self, ridge: float, tolerance: float) -> "SolverPlan":
        """A small relative `ridge` allows huge coefficients, which magnify a block's rounding."""
        is_safe = ridge >= _FLOAT32_RIDGE and tolerance >= _FLOAT32_TOLERANCE
        return replace(self, may_round=self.may_round and is_safe)

    def storage(self, size: Size, blocks: int, support: int) -> Storage:
        """How much of so many rows x `support` blocks to keep. The rest is streamed."""
        if not size.has_queries or self.solver == "cg" or self._is_lazy or self._iterates:
            return Storage(torch.float64, 0)
        rounds = (
            self.may_round
            and self.solver == "nystrom"
            and size.rows * support >= _FLOAT32_FROM
            and float32_products_are_safe(self.budget.device)
        )
        dtype = torch.float32 if rounds else torch.float64
        room = self.budget.plannable - self.held - self.needs(size)
        own = math.ceil(size.rows / self.ranks)
        rows = int(min(room / (blocks * support * dtype.itemsize), own))
        return Storage(dtype, rows if rows >= own / 10 else 0)

    def new_solver(self, tolerance: float, storage: Callable[[int], torch.dtype | None]) -> Solver:
        if self.solver == "direct":
            return Direct(tolerance, self.seed)
        if self.solver == "cg":
            return ConjugateGradients(tolerance, self.seed, is_planned=not self.dtype_was_named)
        kind = IterativeNystrom if self._iterates else Nystrom
        return kind(
            tolerance, self.seed, centres=self.centres, storage=storage, recycles=self.recycles
        )

    @property
    def _is_lazy(self) -> bool:
        """Whether kernel values are never to be stored, if they can be done without."""
        return self.backend != "torch" and (self.backend != "auto" or self.budget.device != CPU)

    @property
    def _iterates(self) -> bool:
        """Whether Nystrom's system is left to conjugate gradients."""
        return self.solver == "nystrom" and (self._is_lazy or self.centres.most > _MOST_FACTORED)

    def _row_bytes(self, size: Size) -> int:
        # The points, and a backend's copy of them.
        numbers = 2 * size.width + 16 + (4 * REMEMBERED if self.solver == "cg" else 0)
        if size.has_queries:
            history = (trail.LENGTH + 2) * (size.actions + 1) if self.recycles else 2 * DEPTH
            numbers += size.width + 7 * size.actions + history + 8
        # Of everyone's rows: the steps, the points with their two sources, and a state to be saved.
        shared = 12 + 3 * size.width + 2 * DEPTH + 5 if self.ranks > 1 else 0
        return 8 * size.rows * numbers // self.ranks + 8 * size.rows * shared

    def _solver_bytes(self, rows: int) -> int:
        if self.solver == "nystrom":
            most = self.centres.most
            return 8 * most * max(candidate_count(rows, most), 5 * most)
        return 8 * rows * (rows if self.solver == "direct" else most_pivots(rows)) // self.ranks


def _parse_centres(centers: Any, rows: int, on_cpu: bool) -> Centres:
    if is_auto(centers):
        least, most = _CENTRES_ON_CPU if on_cpu else _CENTRES_ON_GPU
    else:
        least = most = whole_number("centers", centers, most=_MOST_CENTRES)
    return Centres(min(least, rows), min(most, rows))
