"""What an operator usually does, as a function of the kernel's input."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from mf_scale.coverage.softmax import Softmax, log_odds, quadratic_design
from mf_scale.ridge.pairs import Pairs
from mf_scale.runtime.devices import moved_to
from mf_scale.runtime.sampling import pick_rows
from mf_scale.storage.records import stored

_ROWS, _DIRECTIONS, _CURVED = 4096, 16, 4
_BY_CHANCE = 0.3  # A random operator can seem this deliberate.
_FEW = 256  # So many rows give the components.
_NEGLIGIBLE = 1e-3  # Of the largest spread.


@stored()
@dataclass(frozen=True, eq=False)
class Habit:
    """A logging policy on the input's principal components.

    Attributes:
        spread: (regions, A) gives each action its region's log odds, as far as they are deliberate.
    """

    centre: Tensor
    whitening: Tensor
    policy: Softmax
    spread: Tensor

    @classmethod
    def fit(cls, logged: Pairs, in_region: np.ndarray, seed: int) -> "Habit | None":
        """None for an operator whose actions do not depend on the population."""
        logged = logged.take(logged.classes.new_tensor(pick_rows(len(logged.points), _ROWS, seed)))
        points, regions = logged.points.cpu(), torch.from_numpy(in_region)
        centre = points.mean(0)
        _, spreads, directions = torch.linalg.svd((points - centre)[:_FEW], full_matrices=False)
        kept = slice(int((spreads[:_DIRECTIONS] > _NEGLIGIBLE * spreads[0]).sum()))
        whitening = directions[kept].T * min(len(points), _FEW) ** 0.5 / spreads[kept]
        design = quadratic_design((points - centre) @ whitening, _CURVED)
        policy = Softmax.fit(design, regions[logged.classes.cpu()])
        if (deliberation := policy.deliberation(design)) < _BY_CHANCE:
            return None
        spread = (deliberation * regions.T).contiguous()
        return moved_to(cls(centre, whitening.contiguous(), policy, spread), logged.points.device)

    def __call__(self, points: Tensor) -> Tensor:
        """(m, A) how unusual each action is there. The usual one gets 0."""
        return -log_odds(self.policy(self.design(points))) @ self.spread

    def design(self, points: Tensor) -> Tensor:
        """The policy's inputs."""
        return quadratic_design((points - self.centre) @ self.whitening, _CURVED)
