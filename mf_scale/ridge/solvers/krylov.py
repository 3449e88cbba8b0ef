"""Preconditioned conjugate gradients for many right-hand sides in a row."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from mf_scale.parallel.partition import RowPartition
from mf_scale.runtime.transfers import Readback
from mf_scale.storage import Tree

MOST_STEPS = 1000
REMEMBERED = 24  # Earlier updates in whose span a solve starts.

Map = Callable[[Tensor], Tensor]


@dataclass(frozen=True, eq=False)
class Iterate:
    """(n, c) unknowns, the matrix times them, and the relative residual in the worst column."""

    unknowns: Tensor
    image: Tensor
    residual: float
    steps: int = 0


class Krylov:
    """Solves one positive definite system many times, starting from the earlier solutions.

    Args:
        apply: multiplies by the matrix.
        audit: estimates a product's rounding error from the unknowns and their image. It returns
            rows that are counted as further residuals.
    """

    def __init__(
        self,
        apply: Map,
        precondition: Map,
        partition: RowPartition,
        audit: Callable[[Tensor, Tensor], Tensor] | None = None,
    ) -> None:
        self._apply, self._precondition = apply, precondition
        self._partition, self._audit = partition, audit
        self._last: Iterate | None = None
        self._updates: deque[tuple[Tensor, Tensor]] = deque(maxlen=REMEMBERED)

    def solve(self, targets: Tensor, goal: float, drift: float) -> Iterate:
        """Reach a relative residual of `goal`, or stop when it no longer halves.

        `drift` bounds how far rounding can carry the recurred residual from the true one. Unless
        that is far below the goal, the true one is measured, at one more product.
        """
        measures = drift > 1e-3 * goal
        best = self._start(targets, measures)
        norms = 0.7 * goal * self._partition.norm(targets)
        while best.residual > goal and best.steps < MOST_STEPS:
            update, image, steps = self._descend(
                targets - best.image, norms, MOST_STEPS - best.steps
            )
            self._remember(update, image)
            latest = self._iterate_at(targets, best.unknowns + update, best.image + image, measures)
            has_stalled = not latest.residual < best.residual / 2
            better = latest if latest.residual < best.residual else best
            best = replace(better, steps=best.steps + steps)
            if has_stalled:
                break
        self._last = best
        return best

    @property
    def has_start(self) -> bool:
        return self._last is not None

    def start_from(self, unknowns: Tensor, image: Tensor | None = None) -> None:
        image = self._apply(unknowns) if image is None else image
        self._last = Iterate(unknowns, image, residual=1.0)

    def remeasure(self) -> None:
        """Discard every product so far, because `apply` has become more precise."""
        self._updates.clear()
        if self._last is not None:
            self._last = replace(self._last, image=self._apply(self._last.unknowns))

    def snapshot(self) -> Tree:
        last = [] if self._last is None else [(self._last.unknowns, self._last.image)]
        pairs = [[self._partition.whole(each) for each in pair] for pair in (*last, *self._updates)]
        return {"last and updates": pairs}

    def restore(self, snapshot: Tree, device: torch.device) -> None:
        own = self._partition.own
        pairs = [(x[own].to(device), y[own].to(device)) for x, y in snapshot["last and updates"]]
        self._last = Iterate(*pairs[0], residual=1.0) if pairs else None
        self._updates.extend(pairs[1:])

    def _start(self, targets: Tensor, measures: bool) -> Iterate:
        """The last solution, plus the mix of earlier updates that leaves the least residual."""
        partition, last = self._partition, self._last
        unknowns = image = torch.zeros_like(targets)
        if last is not None and last.image.shape == targets.shape:
            helps = partition.norm(targets - last.image) < partition.norm(targets)
            unknowns, image = last.unknowns * helps, last.image * helps
        if self._updates:
            updates, images = (torch.cat(part, dim=1) for part in zip(*self._updates, strict=True))
            # A mix of nearly equal updates would magnify their rounding errors.
            cutoff = 1e-4 if measures else 1e-8
            inverse = torch.linalg.pinv(
                partition.inner(images, images), rtol=cutoff, hermitian=True
            )
            mix = inverse @ partition.inner(images, targets - image)
            unknowns, image = unknowns + updates @ mix, image + images @ mix
        return self._iterate_at(targets, unknowns, image, measures and last is not None)

    def _remember(self, updates: Tensor, images: Tensor) -> None:
        sizes = self._partition.norm(images).clamp_min(1e-300)
        columns = (updates / sizes).split(1, dim=1), (images / sizes).split(1, dim=1)
        self._updates.extend(zip(*columns, strict=True))

    def _descend(self, start: Tensor, goal: Tensor, most_steps: int) -> tuple[Tensor, Tensor, int]:
        """Conjugate gradients from zero, until the recurred residual meets `goal` in each column."""
        partition, residual = self._partition, start
        update, direction = torch.zeros_like(residual), torch.zeros_like(residual)
        alignment = torch.ones_like(goal)
        active = partition.norm(residual) > goal
        steps = 0
        while steps < most_steps:
            # A GPU prepares the next direction while the host learns whether it is needed.
            goes_on = Readback(active.any())
            if not start.is_cuda and not goes_on.result():
                break
            preconditioned = self._precondition(residual)
            previous, alignment = alignment, partition.sum(residual * preconditioned)
            direction = torch.where(active, preconditioned + alignment / previous * direction, 0)
            if not goes_on.result():
                break
            image = self._apply(direction)
            curvature = partition.sum(direction * image)
            active &= curvature > 0  # Rounding can make the matrix indefinite.
            length = torch.where(active, alignment / curvature, 0)
            update, residual = update + length * direction, residual - length * image
            active &= partition.norm(residual) > goal
            steps += 1
        return update, start - residual, steps

    def _iterate_at(
        self, targets: Tensor, unknowns: Tensor, image: Tensor, measures: bool
    ) -> Iterate:
        if measures:
            image = self._apply(unknowns)
        errors = targets - image
        if measures and self._audit is not None:
            errors = torch.cat([errors, self._audit(unknowns, image)])
        return Iterate(unknowns, image, self._partition.relative(errors, targets))
