"""Anderson acceleration of x -> T(x), limited to fixed points that plain steps would reach."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Annotated

import numpy as np
import torch
from torch import Tensor

from mf_scale.parallel.partition import RowPartition
from mf_scale.storage.records import Codec, stored

DEPTH = 10  # Past steps that the linear model rests on.
HISTORY = 2 * DEPTH  # Numbers that are kept for each row.
_ROWS_FIRST = Codec(lambda secants: secants.movedim(2, 0), lambda secants: secants.movedim(0, 2))
_WORST_GROWTH = 2.0  # A jump that multiplies the change by more is taken back.


@stored()
@dataclass(eq=False)
class Anderson:
    """Fits a linear model to the last few steps, and jumps to that model's fixed point.

    Attributes:
        secants: (2, DEPTH + 1, n): moves of x, and how each moved the change T(x) - x.
        last: x and T(x) - x at the latest point that was kept.
        pause: plain steps still to take before the next jump.
    """

    secants: Annotated[Tensor, _ROWS_FIRST] | None = None
    last: tuple[Tensor, Tensor] | None = None
    recorded: int = 0
    has_jumped: bool = False
    setbacks: int = 0
    pause: int = 0

    def next_point(
        self, x: Tensor, mapped: Tensor, slopes: Tensor, partition: RowPartition
    ) -> Tensor:
        """Where to evaluate T next, given T(x) and its `slopes` for a common shift of all of x."""
        change = mapped - x
        if self.secants is None:
            self.secants = x.new_zeros(2, DEPTH + 1, len(x))
        if self.last is not None:
            last_x, last_change = self.last
            norm = partition.norm
            if self.has_jumped and not norm(change) <= _WORST_GROWTH * norm(last_change):
                self.pause, self.setbacks = 2**self.setbacks, self.setbacks + 1
                self.secants.zero_()
                self.has_jumped = False
                return last_x + last_change
            self._record(self.recorded % DEPTH, x - last_x, change - last_change, partition)
            self.recorded += 1
        # The slowest mode is a common shift, and its secant is known without a step.
        self._record(DEPTH, torch.ones_like(x), slopes - 1, partition)
        self.last, self.pause = (x, change), self.pause - 1
        jump = self._jump(change, partition) if self.recorded and self.pause < 0 else None
        self.has_jumped = jump is not None
        return mapped if jump is None else mapped + jump

    def map_rows(self, change: Callable[[Tensor], Tensor]) -> "Anderson":
        """Apply `change` to each tensor, with the transitions along its first axis."""
        secants = self.secants
        if secants is not None:
            secants = _ROWS_FIRST.load(change(_ROWS_FIRST.dump(secants))).contiguous()
        last = self.last and (change(self.last[0]), change(self.last[1]))
        return replace(self, secants=secants, last=last)

    def _record(self, place: int, move: Tensor, response: Tensor, partition: RowPartition) -> None:
        assert self.secants is not None
        size = torch.maximum(partition.max(move.abs()), partition.max(response.abs())).clamp_min(
            1e-300
        )
        self.secants[0, place], self.secants[1, place] = move / size, response / size

    def _jump(self, change: Tensor, partition: RowPartition) -> Tensor | None:
        """From T(x) to the model's fixed point, unless plain steps would not lead there."""
        assert self.secants is not None
        both, (moves, responses) = self.secants.flatten(0, 1).T, self.secants
        gram = partition.inner(both, both).numpy(force=True).reshape(2, DEPTH + 1, 2, DEPTH + 1)
        among_moves, across, among_responses = gram[0, :, 0], gram[0, :, 1], gram[1, :, 1]
        growths = np.linalg.eigvals(_solve(among_moves, among_moves + across, 1e-8))
        if np.abs(growths).max() > 1:
            return None
        pulls = partition.inner(responses.T, change[:, None]).numpy(force=True)
        mix = change.new_tensor(_solve(among_responses, pulls, 1e-10)[:, 0])
        jump = -(mix @ moves + mix @ responses)
        # A jump against the direction of plain steps would head for an unstable fixed point.
        onward, uneven = change + jump, change - partition.mean(change)
        is_forward = partition.sum(onward * change) > 0 or partition.sum(onward * uneven) > 0
        return jump if is_forward else None


def _solve(gram: np.ndarray, right: np.ndarray, cutoff: float) -> np.ndarray:
    """The least-squares solution, leaving out directions in which the secants nearly repeat."""
    lengths = np.sqrt(gram.diagonal())[:, None]
    lengths = np.where(lengths > 1e-100, lengths, np.inf)
    inverse = np.linalg.pinv(gram / lengths / lengths.T, rtol=cutoff, hermitian=True)
    return inverse @ (right / lengths) / lengths
