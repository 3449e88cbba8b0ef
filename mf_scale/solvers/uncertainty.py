"""The predictive deviation of a ridge regression, at a cost per query that does not grow with n."""

from dataclasses import dataclass

import torch
from torch import Tensor

from mf_scale.backends.products import BACKENDS
from mf_scale.runtime.archive import Tree
from mf_scale.runtime.blocks import spans
from mf_scale.runtime.group import ALONE, Group
from mf_scale.runtime.sampling import pick_rows
from mf_scale.solvers.kernel import PairKernel, Pairs
from mf_scale.solvers.operator import KernelOperator
from mf_scale.solvers.preconditioner import pivoted_cholesky

MOST_CENTRES = 512
_CANDIDATES = 8192
_JITTER = 1e-10


@dataclass(frozen=True, eq=False)
class Uncertainty:
    """variance(x) = K(x, x) - |K(x, centres) @ explains|^2.

    The data informs only the part of the function that the centres span. The rest keeps its prior
    variance, so a query far from every centre is never taken for a certain one.
    """

    kernel: PairKernel
    centres: Pairs
    explains: Tensor

    @classmethod
    def fit(
        cls, kernel: PairKernel, pairs: Pairs, noise: float, seed: int, group: Group = ALONE
    ) -> "Uncertainty":
        """`noise` is n * ridge. With no more than `MOST_CENTRES` pairs, the result is exact."""
        centres = _choose_centres(kernel, pairs, noise, seed)
        among = kernel.matrix(centres, centres)
        among.diagonal().add_(_JITTER * (float(among.diagonal().max()) or 1.0))
        identity = torch.eye(len(among), dtype=among.dtype, device=among.device)
        whitening = torch.linalg.solve_triangular(
            torch.linalg.cholesky(among), identity, upper=False
        ).T
        gram = torch.zeros_like(among)
        for rows in spans(len(pairs.points), _block_rows(among)):
            features = kernel.matrix(pairs.take(rows), centres) @ whitening
            gram += group.inner(features, features)
        evidence, directions = torch.linalg.eigh(gram)
        evidence = evidence.clamp_min(0)
        explains = whitening @ (directions * (evidence / (evidence + noise)).sqrt())
        return cls(kernel, centres, explains)

    def at(self, queries: Pairs) -> Tensor:
        """(m,) standard deviations, in units of the process's amplitude."""
        variances = self.kernel.diagonal(queries.points)
        for rows in spans(len(variances), _block_rows(variances)):
            explained = self.kernel.matrix(queries.take(rows), self.centres) @ self.explains
            variances[rows] -= explained.square_().sum(1)
        return variances.clamp_min(0).sqrt()

    def for_each_class(self, points: Tensor) -> Tensor:
        """(m, A) standard deviations."""
        ones = torch.ones_like(points[:, 0], dtype=torch.int64)
        columns = [self.at(Pairs(points, each * ones)) for each in range(self.kernel.classes)]
        return torch.stack(columns, dim=1)

    def to_tree(self) -> Tree:
        return self.centres._asdict() | {"explains": self.explains}

    @classmethod
    def from_tree(cls, tree: Tree, kernel: PairKernel) -> "Uncertainty":
        return cls(kernel, Pairs(tree["points"], tree["classes"]), tree["explains"])


def _choose_centres(kernel: PairKernel, pairs: Pairs, noise: float, seed: int) -> Pairs:
    picked = pick_rows(len(pairs.points), _CANDIDATES, seed)
    candidates = pairs.take(torch.as_tensor(picked, device=pairs.points.device))
    if len(picked) <= MOST_CENTRES:
        return candidates
    operator = KernelOperator(kernel, candidates, BACKENDS["torch"], torch.float64)
    # No row's variance is below noise / n, so missing that much on average costs little.
    enough = noise * len(picked) / len(pairs.points)
    pivots = pivoted_cholesky(operator, MOST_CENTRES, enough, seed).pivots
    return candidates.take(pivots if len(pivots) else slice(1))


def _block_rows(like: Tensor) -> int:
    return 512 if like.device.type == "cpu" else 2**15
