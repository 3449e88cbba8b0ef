"""Choosing the solver from the problem's size and the type of device, and what it may store."""

import math
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import torch

from mf_scale.backends.products.choose import can_fuse, require_backend
from mf_scale.errors import InputError
from mf_scale.kernels.base import Kernel
from mf_scale.parallel.partition import UNSHARED, RowPartition
from mf_scale.parallel.ranks import Ranks
from mf_scale.ridge.basis import Centres
from mf_scale.ridge.footprint import Size, needed_bytes, require_memory
from mf_scale.ridge.solvers.base import Method, RidgeSystem, Solver
from mf_scale.ridge.solvers.cg import ConjugateGradients
from mf_scale.ridge.solvers.direct import Direct
from mf_scale.ridge.solvers.nystrom import IterativeNystrom, Nystrom
from mf_scale.ridge.uncertainty import MOST_CENTRES
from mf_scale.runtime.devices import CPU, float32_products_are_safe
from mf_scale.runtime.mapped import require_disk
from mf_scale.runtime.memory import Budget

# With more rows, "auto" chooses Nystrom.
_EXACT_ON_CPU, _EXACT_ON_GPU = 4_000, 2**14
_DIRECT_AT_MOST = 40_000
_CENTRES_ON_CPU, _CENTRES_ON_GPU = Centres(512, 2048), Centres(1024, 4096)
_MOST_FACTORED = 2**13  # With more centres, Nystrom's system is solved iteratively.
LONG = 2**17  # From this many rows on, passes over them cost more than a sample's matrices.
_FUSED_WIDEST = 48
_FLOAT32_FROM = 2**23  # A block with fewer entries gains too little from float32.
# Float32 blocks would show in the answer below this accuracy, solver tolerance or relative ridge.
_FLOAT32_ACCURACY, _FLOAT32_TOLERANCE, _FLOAT32_RIDGE = 1e-3, 5e-7, 5e-7


@dataclass(frozen=True)
class SolverOptions:
    """None stands for "auto".

    Attributes:
        budget: the device, and the memory of one rank.
        tolerance: the relative residual that each solve must reach.
        accuracy: the relative error that the caller accepts in its final answer.
        recycles: whether later targets will nearly repeat earlier ones, so solves can be reused.
        stops_at_noise: see `RidgeSystem`.
    """

    budget: Budget
    method: Method | None = None
    centres: int | None = None
    backend: str = "auto"
    dtype: torch.dtype | None = None
    tolerance: float = 1e-6
    accuracy: float = 1e-3
    recycles: bool = False
    stops_at_noise: bool = False


class Storage(NamedTuple):
    """The first `rows` rows of a kernel block are kept, in `dtype`."""

    dtype: torch.dtype
    rows: int


@dataclass(frozen=True)
class SolverPlan:
    """`backend` may still be "auto", since the best one depends on the tuned kernel.

    Attributes:
        dtype: that of lazy kernel products.
        ranks: how many processes share the rows.
        held: bytes of the budget that the caller's own data takes.
        scratch: a folder for that data, if it does not fit in the budget.
    """

    options: SolverOptions
    method: Method
    centres: Centres
    backend: str
    dtype: torch.dtype
    ranks: int = 1
    held: float = 0
    scratch: Path | None = None

    @property
    def budget(self) -> Budget:
        return self.options.budget

    @property
    def recycles(self) -> bool:
        return self.options.recycles and self.method is Method.NYSTROM

    def partition(self, ranks: Ranks, rows: int) -> RowPartition:
        return RowPartition(ranks, rows) if self.ranks > 1 else UNSHARED

    def can_hold(self, data: int, size: Size) -> bool:
        return data <= min(self.budget.size / 2, self.budget.plannable - self.needs(size))

    def holding(self, data: int, size: Size) -> "SolverPlan":
        """The plan with room for `data` bytes of the caller's, in memory or else on disk."""
        if self.can_hold(data, size):
            return replace(self, held=data)
        folder = Path(tempfile.gettempdir())
        require_disk(folder, data, "set TMPDIR to another folder, or raise memory=")
        return replace(self, scratch=folder)

    def for_sample(self, rows: int) -> "SolverPlan":
        """A quick plan for a small sample, whatever solver the whole fit will use."""
        method = Method.DIRECT if rows <= 2 * MOST_CENTRES else Method.NYSTROM
        centres = Centres(MOST_CENTRES, MOST_CENTRES)  # The uncertainty needs this many anyway.
        options = replace(self.options, recycles=False)
        return SolverPlan(options, method, centres, "torch", torch.float64, held=self.held)

    def needs(self, size: Size) -> int:
        """The bytes that a fit cannot do without."""
        return needed_bytes(size, self.method, self.centres.most, self.ranks)

    def fused(self, size: Size, relative_ridge: float, kernel: Kernel) -> "SolverPlan":
        """The plan with float32 products that store nothing, if they suit the tuned regression.

        They need the iterative solver. A factor from float64 entries would magnify their rounding.
        """
        is_open = self.backend == "auto" and self.budget.device == CPU
        rounds = self._may_round(size, relative_ridge, self.centres.most)
        # Wider products lose to a stored block, or in a single fit to the exact Gram matrix.
        widest = max(_FUSED_WIDEST, 0 if size.has_queries else self.centres.least // 6)
        if is_open and size.rows >= LONG and rounds and size.width <= widest and can_fuse(kernel):
            return replace(self, backend="numba", dtype=torch.float32)
        return self

    def storage(self, size: Size, relative_ridge: float, blocks: int, columns: int) -> Storage:
        """How much to keep of so many rows x `columns` blocks. The rest is recomputed as needed."""
        if not size.has_queries or self.method is Method.CG or self._is_lazy or self._iterates:
            return Storage(torch.float64, 0)
        rounds = self._may_round(size, relative_ridge, columns)
        is_safe = float32_products_are_safe(self.budget.device)
        dtype = torch.float32 if rounds and is_safe else torch.float64
        room = self.budget.plannable - self.held - self.needs(size)
        own = math.ceil(size.rows / self.ranks)
        rows = int(min(room / (blocks * columns * dtype.itemsize), own))
        return Storage(dtype, rows if rows >= own / 10 else 0)

    def solver(self, system: RidgeSystem, storage: Callable[[int], torch.dtype | None]) -> Solver:
        if self.method is Method.DIRECT:
            return Direct(system)
        if self.method is Method.CG:
            return ConjugateGradients(system, warns=self.options.dtype is not None)
        kind = IterativeNystrom if self._iterates else Nystrom
        return kind(system, self.centres, storage, self.recycles)

    @property
    def _is_lazy(self) -> bool:
        """Whether the backend computes kernel values on the fly, so that none should be stored."""
        return self.backend != "torch" and (self.backend != "auto" or self.budget.device != CPU)

    @property
    def _iterates(self) -> bool:
        is_too_large = self.centres.most > _MOST_FACTORED
        return self.method is Method.NYSTROM and (self._is_lazy or is_too_large)

    def _may_round(self, size: Size, relative_ridge: float, columns: int) -> bool:
        return (
            self.method is Method.NYSTROM
            and self.options.dtype != torch.float64
            and self.options.accuracy >= _FLOAT32_ACCURACY
            and self.options.tolerance >= _FLOAT32_TOLERANCE
            # A small ridge allows huge coefficients, which magnify the entries' rounding errors.
            # A single fit measures that afterwards instead.
            and (relative_ridge >= _FLOAT32_RIDGE or not size.has_queries)
            and size.rows * columns >= _FLOAT32_FROM
        )


def plan_solver(options: SolverOptions, size: Size, ranks: int = 1) -> SolverPlan:
    """Memory never picks the method. A fit that would not fit in memory is refused at once."""
    method, backend, dtype, rows = options.method, options.backend, options.dtype, size.rows
    on_cpu = options.budget.device.type == "cpu"
    if method is None:
        method = Method.DIRECT if backend == "auto" else Method.CG
        if options.centres or rows > (_EXACT_ON_CPU if on_cpu else _EXACT_ON_GPU):
            method = Method.NYSTROM
    if method is Method.DIRECT and backend == "auto":
        backend = "torch"  # It takes too few lazy products to repay compiling a kernel.
    require_backend(backend, options.budget.device)
    if method is Method.DIRECT and rows > _DIRECT_AT_MOST:
        raise InputError(
            f"solver='direct' takes at most {_DIRECT_AT_MOST:,} rows, and there are {rows:,}; "
            "use solver='nystrom' or solver='cg'."
        )
    # Nystrom's whitening magnifies rounding errors, so it can use float32 only as in `fused`.
    if method is not Method.CG or (dtype is None and on_cpu):
        dtype = torch.float64
    centres = _CENTRES_ON_CPU if on_cpu else _CENTRES_ON_GPU
    centres = Centres(*(min(options.centres or count, rows) for count in centres))
    ranks = 1 if method is Method.DIRECT or rows < ranks else ranks
    require_memory(options.budget, size, method, centres.most, ranks)
    return SolverPlan(options, method, centres, backend, dtype or torch.float32, ranks)
