"""Transitions in a few coordinates."""

from dataclasses import dataclass, replace
from itertools import pairwise, starmap
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mf_scale.data.actions import ActionSet
from mf_scale.embedding.views.base import MOST_SAMPLED
from mf_scale.runtime.devices import moved_to

SAMPLE = slice(MOST_SAMPLED)
_DECAY = 0.3  # Of a term's size with each degree, so that a wavy effect needs strong evidence.


class Design(NamedTuple):
    """How the A actions enter a regression.

    Attributes:
        effects: (A, K) their features, which can add up to a constant.
        groups: the features that share a prior.
        regions: (A, R) ones for each action's group of nearby actions.
    """

    effects: Tensor
    groups: list[slice]
    regions: Tensor

    @classmethod
    def of(cls, actions: ActionSet) -> "Design":
        regions = torch.from_numpy(actions.in_region)
        if not actions.levers:
            return cls(regions, [slice(len(actions))], regions)
        values, degrees = actions.terms
        cuts = np.unique([*np.searchsorted(degrees, [1, 2, 3]), len(degrees)]).tolist()
        return cls(
            torch.from_numpy(values * _DECAY**degrees), [*starmap(slice, pairwise(cuts))], regions
        )

    def at_each(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """Each point with the features of each action."""
        return points.repeat_interleave(len(self.effects), 0), self.effects.repeat(len(points), 1)


@dataclass(frozen=True, eq=False)
class Observed:
    """The rows are distinct and in random order, and all tensors are on the CPU.

    Attributes:
        before, after: (n, k) coordinates. After a terminal transition they stay as they were.
        action: (n,) the numbers of the logged actions.
        rewards: (n,) with a mean square of one.
        continues: (n,) ones where the episode goes on.
        allowed: (n, A) flags for the actions that are allowed after each transition.
        noise: (k, k) the covariance of a typical population's sampling error.
    """

    before: Tensor
    after: Tensor
    action: Tensor
    rewards: Tensor
    continues: Tensor
    allowed: Tensor
    noise: Tensor
    design: Design

    def __len__(self) -> int:
        return len(self.rewards)

    @property
    def width(self) -> int:
        return self.before.shape[1]

    @property
    def actions(self) -> int:
        return len(self.design.effects)

    @property
    def taken(self) -> Tensor:
        """(n, K) the logged actions' features."""
        return self.design.effects[self.action]

    @property
    def region(self) -> Tensor:
        """(n, R) ones for their regions."""
        return self.design.regions[self.action]

    @property
    def varying_masks(self) -> Tensor:
        """The distinct columns of `allowed` that are not constant, centred."""
        masks = self.allowed.to(self.rewards).unique(dim=1)
        return (masks - masks.mean(0))[:, masks.std(0) > 0]

    def take(self, rows: slice | Tensor) -> "Observed":
        columns = {
            k: column[rows] for k, column in vars(self).items() if k not in ("noise", "design")
        }
        return replace(self, **columns)

    def to(self, device: torch.device) -> "Observed":
        design = self.design._replace(effects=self.design.effects.to(device))
        return replace(moved_to(self, device), design=design)

    def onto(self, basis: Tensor) -> "Observed":
        before, after = self.before @ basis, self.after @ basis
        return replace(self, before=before, after=after, noise=basis.T @ self.noise @ basis)
