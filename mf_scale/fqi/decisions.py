"""A model's choices, with how sure it is of each."""

from dataclasses import dataclass, fields
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mf_scale.coverage.coverage import Coverage
from mf_scale.errors import InputError
from mf_scale.model.function import KernelFunction
from mf_scale.ridge.pairs import Pairs
from mf_scale.ridge.uncertainty import Uncertainty

NEW_POPULATION = "the population is unlike any logged"
NEW_ACTION = "the action was almost never logged for a population like this"


@dataclass(frozen=True, eq=False)
class Decisions:
    """One entry per population in each field.

    Attributes:
        action: the best allowed label, or the fallback where flagged.
        margin: the best Q less the second best. It is infinite if only one action is allowed.
        uncertainty: the margin's standard deviation in the last regression.
        flagged: whether the population, or the best action for it, is unlike anything logged.
        reason: which of the two, or "".
    """

    action: np.ndarray
    margin: np.ndarray
    uncertainty: np.ndarray
    flagged: np.ndarray
    reason: np.ndarray

    def __len__(self) -> int:
        return len(self.action)

    @classmethod
    def joined(cls, parts: list["Decisions"]) -> "Decisions":
        return cls(
            *(np.concatenate([getattr(p, field.name) for p in parts]) for field in fields(cls))
        )


@dataclass(frozen=True, eq=False)
class Decider:
    function: KernelFunction
    experience: Coverage
    uncertainty: Uncertainty
    labels: np.ndarray
    bounds: tuple[float, float]

    def __call__(
        self, embeddings: Tensor, moments: Tensor, context: Tensor, allowed: np.ndarray | None
    ) -> Decisions:
        """For a block of populations, in float64."""
        space = self.function.space
        stored = moments if space.projection.uses_moments else embeddings
        points = space.points(space.projection(stored, context))
        values = self.function.at(points)
        if allowed is not None:
            values = values.masked_fill(~torch.tensor(allowed, device=values.device), -torch.inf)
        values = torch.nn.functional.pad(values, (0, 1), value=-torch.inf)
        ranked, order = values.sort(dim=1, descending=True, stable=True)
        best, has_rival = order[:, 0], ranked[:, 1].isfinite()
        top = ranked[:, :2].clamp(*self.bounds)
        margin = torch.where(has_rival, top[:, 0] - top[:, 1], torch.inf)
        deviation = self.uncertainty.between(
            points, best, torch.where(has_rival, order[:, 1], best)
        )
        is_new = self.experience.are_new(embeddings, moments, context)
        traits = self.experience.traits(embeddings, moments, context)
        is_untried = self.experience.are_untried(traits, Pairs(points, best))
        return Decisions(
            self.labels[best.numpy(force=True)],
            margin.numpy(force=True),
            (self.function.amplitude * deviation * has_rival).numpy(force=True),
            is_new | is_untried,
            np.array(["", NEW_ACTION, NEW_POPULATION], object)[np.maximum(2 * is_new, is_untried)],
        )


def with_fallback(
    decisions: Decisions, fallback: Any, labels: np.ndarray, allowed: np.ndarray | None
) -> Decisions:
    """A mask that forbids the fallback wins over it."""
    is_replaced = decisions.flagged.copy()
    if allowed is not None:
        is_replaced &= allowed[:, labels.tolist().index(fallback)]
    action = np.where(is_replaced, fallback, decisions.action)
    return Decisions(**vars(decisions) | {"action": action})


def checked_fallback(fallback: Any, labels: np.ndarray) -> Any:
    fallback = getattr(fallback, "value", fallback)
    if np.ndim(fallback) or fallback not in labels.tolist():
        raise InputError(
            f"fallback is {fallback!r}; give one of the model's actions, {labels.tolist()}."
        )
    return labels[labels.tolist().index(fallback)]
