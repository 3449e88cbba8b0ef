"""The predictive deviation of a ridge regression, at a cost per query that does not grow with n."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from mf_scale.ridge.basis import Basis
from mf_scale.ridge.factored import FactoredKernel
from mf_scale.ridge.pairs import Columns, PairKernel, Pairs
from mf_scale.runtime.blocks import joined, tile_rows
from mf_scale.runtime.shrinking import Blocks
from mf_scale.storage.records import stored

MOST_CENTRES = 512


@stored(without=("kernel",))
@dataclass(frozen=True, eq=False)
class Uncertainty:
    """variance(x) = K(x, x) - |K(x, centres) @ explains|^2.

    The centres are `points` and `classes`, sorted by class. The data informs only the part of the
    function that they span. The rest keeps its prior variance, so a query far from every centre is
    never taken for a certain one.
    """

    kernel: PairKernel
    points: Tensor
    classes: Tensor
    explains: Tensor

    @classmethod
    def of(cls, basis: Basis, gram: Tensor) -> "Uncertainty":
        """`gram` is that of the rows' features over their noise's standard deviation."""
        evidence, directions = torch.linalg.eigh(gram)
        evidence = evidence.clamp_min(0)
        explains = basis.whitening @ (directions * (evidence / (evidence + 1)).sqrt())
        order = basis.centres.classes.argsort(stable=True)
        return cls(basis.kernel, *basis.centres.take(order), explains[order])

    def at(self, queries: Pairs) -> Tensor:
        """(m,) standard deviations, in units of the process's amplitude."""

        def explained(rows: slice) -> Tensor:
            return (self._columns(queries.take(rows)) @ self.explains).square_().sum(1)

        variances = self.kernel.diagonal(queries)
        for rows, block in Blocks(tile_rows(self.explains)).map(explained, len(variances)):
            variances[rows] -= block
        return variances.clamp_min_(0).sqrt_()

    def for_each_class(self, points: Tensor) -> Tensor:
        """(m, A) standard deviations. All classes together cost about as much as one."""
        if isinstance(kernel := self.kernel, FactoredKernel):

            def unexplained(rows: slice) -> Tensor:
                (block,) = self._columns.uncoupled(points[rows])
                return kernel.unexplained(points[rows], block, self.classes, self.explains)

            blocks = [block for _, block in Blocks(128).map(unexplained, len(points))]
            return joined(blocks).relu().sqrt()

        def explained(rows: slice) -> Tensor:
            terms = zip(self._columns.uncoupled(points[rows]), self.kernel.couplings, strict=True)
            first, *rest = (self._explained(block, *coupling) for block, coupling in terms)
            return torch.linalg.vector_norm(sum(rest, first), dim=2).square_().T

        any_class = Pairs(points, self.classes[:1].expand(len(points)))
        variances = self.kernel.diagonal(any_class)[:, None].repeat(1, self.kernel.classes)
        height = max(2 * tile_rows(self.explains) // self.kernel.classes, 32)
        for rows, block in Blocks(height).map(explained, len(points)):
            variances[rows] -= block
        return variances.clamp_min_(0).sqrt_()

    def between(self, points: Tensor, first: Tensor, second: Tensor) -> Tensor:
        """(m,) standard deviations of the difference between two classes at each point."""

        def variances(rows: slice) -> Tensor:
            one, other = Pairs(points[rows], first[rows]), second[rows]
            explained = self._columns.differences(one, other) @ self.explains
            return self.kernel.distances(one, other) - explained.square_().sum(1)

        blocks = [block for _, block in Blocks(256).map(variances, len(points))]
        return joined(blocks).relu_().sqrt_()

    def _explained(self, block: Tensor, same: float, different: float) -> Tensor:
        """(A, m, centres): one term's K(x, centres) @ explains, as if x were of each class."""
        parts = block.new_empty(self.kernel.classes, *block.shape)
        for part, columns, explains in zip(
            parts, block.split(self._counts, dim=1), self.explains.split(self._counts), strict=True
        ):
            torch.mm(columns, explains, out=part)
        return torch.add(parts.sum(0).mul_(different), parts, alpha=same - different, out=parts)

    @cached_property
    def _columns(self) -> Columns:
        return Columns(self.kernel, Pairs(self.points, self.classes))

    @cached_property
    def _counts(self) -> list[int]:
        return self.classes.bincount(minlength=self.kernel.classes).tolist()
