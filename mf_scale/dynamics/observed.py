"""Transitions in a few coordinates."""

from dataclasses import dataclass, replace

from torch import Tensor

from mf_scale.embedding.views.base import MOST_SAMPLED

SAMPLE = slice(MOST_SAMPLED)


@dataclass(frozen=True, eq=False)
class Observed:
    """The rows are distinct and in random order, and all tensors are on the CPU.

    Attributes:
        before, after: (n, k) coordinates. After a terminal transition they stay as they were.
        taken: (n, A) ones for the logged actions.
        rewards: (n,) with a mean square of one.
        continues: (n,) ones where the episode goes on.
        allowed: (n, A) flags for the actions that are allowed after each transition.
        noise: (k, k) the covariance of a typical population's sampling error.
    """

    before: Tensor
    after: Tensor
    taken: Tensor
    rewards: Tensor
    continues: Tensor
    allowed: Tensor
    noise: Tensor

    def __len__(self) -> int:
        return len(self.rewards)

    @property
    def width(self) -> int:
        return self.before.shape[1]

    @property
    def actions(self) -> int:
        return self.taken.shape[1]

    def take(self, rows: slice | Tensor) -> "Observed":
        columns = {name: column[rows] for name, column in vars(self).items() if name != "noise"}
        return replace(self, **columns)

    def onto(self, basis: Tensor) -> "Observed":
        before, after = self.before @ basis, self.after @ basis
        return replace(self, before=before, after=after, noise=basis.T @ self.noise @ basis)
