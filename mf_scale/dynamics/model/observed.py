"""Transitions in a few coordinates."""

from dataclasses import dataclass, field, replace
from itertools import pairwise, starmap
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mf_scale.data.actions import ActionSet
from mf_scale.embedding.views.base import MOST_SAMPLED
from mf_scale.storage.records import stored

SAMPLE = slice(MOST_SAMPLED)
SHIFT = 1e-4  # For derivatives by finite differences.
_COLUMNS = "before", "after", "action", "rewards", "continues", "allowed", "weights"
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
            return cls(regions, [slice(0, len(actions))], regions)
        values, degrees = actions.terms
        cuts = np.unique([*np.searchsorted(degrees, [1, 2, 3]), len(degrees)]).tolist()
        return cls(
            torch.from_numpy(values * _DECAY**degrees), [*starmap(slice, pairwise(cuts))], regions
        )

    @property
    def lasting(self) -> Tensor:
        """The features through which an earlier action acts. For levers, only the linear ones."""
        return self.effects[:, : self.groups[:2][-1].stop]

    def at_each(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """Each point with the features of each action."""
        return points.repeat_interleave(len(self.effects), 0), self.effects.repeat(len(points), 1)


@stored()
class Layout(NamedTuple):
    """A state's columns, in this order.

    Attributes:
        seen: coordinates of the population, which its agents show with noise.
        hidden: causes that no column shows.
        context: what the context does to the outcomes. It is known exactly.
        lags: how many earlier actions follow, latest first. Each has its `Design.lasting` features,
            or zeros if it is unknown.
    """

    seen: int = 0
    hidden: int = 0
    context: int = 0
    lags: int = 0

    @property
    def moving(self) -> int:
        """The columns whose steps are learned."""
        return self.seen + self.hidden

    @property
    def present(self) -> int:
        return self.moving + self.context

    def next_past(self, states: Tensor, taken: Tensor) -> Tensor:
        """The earlier actions of the states that follow."""
        past = states[:, self.present :]
        terms = past.shape[1] // max(self.lags, 1)
        return torch.cat([taken[:, :terms], past], dim=1)[:, : past.shape[1]]

    def visible(self, states: Tensor) -> Tensor:
        """The columns that one population and its context show."""
        return torch.cat([states[:, : self.seen], states[:, self.moving : self.present]], dim=1)


@dataclass(frozen=True, eq=False)
class Observed:
    """The rows are distinct.

    Attributes:
        before, after: coordinates or states. After a terminal transition they stay as they were.
        action: (n,) the numbers of the logged actions.
        rewards: (n,) with a mean square of one.
        continues: (n,) ones where the episode goes on.
        allowed: (n, A) flags for the actions that are allowed after each transition.
        noise: the covariance of a typical row's error, in the columns that have any.
        weights: (n,) stabilised inverse-propensity weights, if the chances were logged.
        is_weighted: whether regressions use them.
    """

    before: Tensor
    after: Tensor
    action: Tensor
    rewards: Tensor
    continues: Tensor
    allowed: Tensor
    noise: Tensor
    design: Design
    layout: Layout = field(default_factory=Layout)
    weights: Tensor | None = None
    is_weighted: bool = False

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

    @property
    def columns(self) -> list[str]:
        return [name for name in _COLUMNS if getattr(self, name) is not None]

    def weighed(self, table: Tensor) -> Tensor:
        """An (n, any) table, with each row counting as it does in regressions."""
        return (
            table * self.weights[:, None]
            if self.is_weighted and self.weights is not None
            else table
        )

    def take(self, rows: slice | Tensor) -> "Observed":
        return replace(self, **{name: getattr(self, name)[rows] for name in self.columns})

    @staticmethod
    def joined(parts: list["Observed"]) -> "Observed":
        columns: dict[str, Any] = {
            name: torch.cat([getattr(each, name) for each in parts]) for name in parts[0].columns
        }
        return replace(parts[0], **columns)

    def onto(self, basis: Tensor) -> "Observed":
        before, after = self.before @ basis, self.after @ basis
        return replace(self, before=before, after=after, noise=basis.T @ self.noise @ basis)
