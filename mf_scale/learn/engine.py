"""Choosing the solver, backend and precision. They change the cost of a fit, not its answer."""

from dataclasses import dataclass
from typing import Any

import torch

from mf_scale.backends.products import BACKEND_NAMES, require_keops
from mf_scale.embedding.vectors import EmbeddingOptions
from mf_scale.errors import InputError
from mf_scale.runtime.memory import Budget
from mf_scale.runtime.options import one_of
from mf_scale.solvers.base import Solver
from mf_scale.solvers.cg import ConjugateGradients
from mf_scale.solvers.direct import Direct

_SOLVERS: dict[str, type[Solver]] = {"cg": ConjugateGradients, "direct": Direct}
_DIRECT_BY_DEFAULT = 12_000
_DIRECT_AT_MOST = 40_000


@dataclass(frozen=True)
class Engine:
    """`backend` may still be "auto", since the choice depends on the tuned kernel."""

    solver: str
    backend: str
    dtype: torch.dtype
    budget: Budget
    seed: int

    @classmethod
    def plan(cls, solver: Any, backend: Any, options: EmbeddingOptions, rows: int) -> "Engine":
        """Decide from size and device type alone, and refuse now what would not fit later."""
        solver = one_of("solver", solver, ("auto", *_SOLVERS))
        backend = one_of("backend", backend, BACKEND_NAMES)
        dtype, budget = options.dtype, options.budget
        on_cpu = budget.device.type == "cpu"
        if solver == "auto":
            is_small = on_cpu and rows <= _DIRECT_BY_DEFAULT
            solver = "direct" if is_small and backend == "auto" else "cg"
        if solver == "direct" and backend == "auto":
            backend = "torch"  # Too few lazy products are left to repay compiling KeOps.
        if backend == "keops":
            require_keops()
        if solver == "direct" and rows > _DIRECT_AT_MOST:
            raise InputError(
                f"solver='direct' takes at most {_DIRECT_AT_MOST:,} rows, and there are {rows:,}; "
                "use solver='cg'."
            )
        budget.require(
            _SOLVERS[solver].bytes_needed(rows),
            f"solver={solver!r} on {rows:,} rows",
            "use solver='cg'" if solver == "direct" else "use fewer rows",
        )
        if solver == "direct" or (dtype is None and on_cpu):
            dtype = torch.float64
        return cls(solver, backend, dtype or torch.float32, budget, options.seed)

    def new_solver(self, tolerance: float) -> Solver:
        return _SOLVERS[self.solver](tolerance, self.seed)

    def can_store(self, queries: int, rows: int) -> bool:
        """Whether to keep a queries x rows block beside the factor. "cg" never keeps one."""
        # Room for two, as the paper's kernel has two terms.
        needed = Direct.bytes_needed(rows) + 2 * 8 * queries * rows
        return (self.solver, self.backend) == ("direct", "torch") and needed <= self.budget.size / 2
