"""The greedy policy of a fitted Q, with how sure it is of each choice."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Annotated, Any

import numpy as np
import torch
from torch import Tensor

from mf_scale.coverage.coverage import Coverage
from mf_scale.data.arrays import to_numpy
from mf_scale.data.labels import Labels
from mf_scale.data.names import column_names
from mf_scale.data.populations import Populations
from mf_scale.data.schema import Schema
from mf_scale.embedding.summaries import Summaries
from mf_scale.errors import InputError
from mf_scale.fqi.iteration import FittedQ
from mf_scale.model.function import KernelFunction
from mf_scale.model.inputs import as_allowed
from mf_scale.ridge.pairs import Pairs
from mf_scale.ridge.uncertainty import Uncertainty
from mf_scale.runtime.progress import Advance, ignore
from mf_scale.storage.records import Codec, Key, stored

NEW_POPULATION = "the population is unlike any logged"
NEW_ACTION = "the action was almost never logged for a population like this"

# These floats are stored as a tensor, because JSON has no infinity.
_FLOATS = Codec(lambda xs: torch.from_numpy(np.array(xs, float)), lambda xs: tuple(xs.tolist()))


@dataclass(frozen=True, eq=False)
class Decisions:
    """One entry per population in each field.

    Attributes:
        action: the best allowed label, or the fallback where flagged.
        margin: the best Q less the second best. It is infinite if only one action is allowed.
        uncertainty: the margin's standard deviation in the last regression.
        flagged: whether the population, or the best action for it, is unlike anything logged.
        reason: which of the two, or "".
        column: for a population that is unlike any logged, the column that is most so, or "".
    """

    action: np.ndarray
    margin: np.ndarray
    uncertainty: np.ndarray
    flagged: np.ndarray
    reason: np.ndarray
    column: np.ndarray

    def __len__(self) -> int:
        return len(self.action)


@stored("function", "labels", "bounds", "errors", Key("experience", "coverage"), "uncertainty")
@dataclass(frozen=True, eq=False)
class GreedyPolicy:
    """All that a fitted `MFFQI` keeps.

    Attributes:
        errors: the estimated error in Q after each step of the fit.
        uncertainty: None if the function's pessimism already holds it.
    """

    function: KernelFunction
    labels: Labels
    bounds: Annotated[tuple[float, float], _FLOATS]
    errors: Annotated[tuple[float, ...], _FLOATS]
    coverage: Coverage
    uncertainty: Uncertainty | None

    @classmethod
    def of(
        cls,
        fitted: FittedQ,
        function: KernelFunction,
        summaries: Summaries,
        originals: np.ndarray,
        seed: int,
    ) -> "GreedyPolicy":
        system, problem = fitted.system, fitted.system.problem
        return cls(
            function,
            problem.labels,
            problem.bounds,
            tuple(fitted.errors),
            Coverage.of(summaries, problem.steps, originals, system.logged, seed),
            None if system.pessimism else system.uncertainty(fitted.fit),
        )

    @property
    def schema(self) -> Schema | None:
        return self.function.schema

    def to(self, device: torch.device) -> "GreedyPolicy":
        function = self.function.to(device)
        uncertainty = self.uncertainty and self.uncertainty.to(function.spec.kernel, device)
        return replace(self, function=function, uncertainty=uncertainty)

    @torch.inference_mode()
    def choose(
        self, batches: list[Populations], allowed: Any, memory: Any, advance: Advance = ignore
    ) -> tuple[np.ndarray, np.ndarray]:
        """The best labels and the Q-values, from one pass over the agents."""
        allowed = self.masks(batches, allowed)
        values = to_numpy(self.function(batches, memory, advance))
        # Actions are ranked before truncation, which would make ties.
        ranked = values if allowed is None else np.where(allowed, values, -np.inf)
        return self.labels[ranked.argmax(axis=1)], values.clip(*self.bounds)

    @torch.inference_mode()
    def decide(
        self, batches: list[Populations], allowed: Any, memory: Any, fallback: Any
    ) -> Decisions:
        place = None if fallback is None else self._place_of_fallback(fallback)
        allowed = self.masks(batches, allowed)
        maps = self.coverage.embedder, self.coverage.moment_map
        parts = [
            self.decide_from(means[0], means[1], given, None if allowed is None else allowed[rows])
            for rows, means, given in self.function.blocks(maps, batches, memory)
        ]
        found = Decisions(
            *map(np.concatenate, zip(*(vars(p).values() for p in parts), strict=True))
        )
        if place is None:
            return found
        # Where a mask forbids the fallback, the best allowed action stays.
        is_replaced = found.flagged if allowed is None else found.flagged & allowed[:, place]
        return replace(found, action=np.where(is_replaced, self.labels[place], found.action))

    def decide_from(
        self, embeddings: Tensor, moments: Tensor, context: Tensor, allowed: np.ndarray | None
    ) -> Decisions:
        """`decide` for populations that are already summarised, in float64."""
        function, spec = self.function, self.function.spec
        points = spec.points(spec.view(spec.view.select(embeddings, moments), context))
        values = function.at(points)
        if allowed is not None:
            values = values.masked_fill(~torch.tensor(allowed, device=values.device), -torch.inf)
        values = torch.nn.functional.pad(values, (0, 1), value=-torch.inf)
        ranked, order = values.sort(dim=1, descending=True, stable=True)
        best, has_rival = order[:, 0], ranked[:, 1].isfinite()
        top = ranked[:, :2].clamp(*self.bounds)
        margin = torch.where(has_rival, top[:, 0] - top[:, 1], torch.inf)
        uncertainty = function.pessimism.uncertainty if function.pessimism else self.uncertainty
        assert uncertainty is not None
        deviation = uncertainty.between(points, best, torch.where(has_rival, order[:, 1], best))
        is_new, oddest = self.coverage.are_new(embeddings, moments, context)
        described = self.coverage.descriptors(embeddings, moments, context)
        is_untried = self.coverage.are_untried(described, Pairs(points, best))
        return Decisions(
            self.labels[best.numpy(force=True)],
            margin.numpy(force=True),
            (function.amplitude * deviation * has_rival).numpy(force=True),
            is_new | is_untried,
            np.array(["", NEW_ACTION, NEW_POPULATION], object)[np.maximum(2 * is_new, is_untried)],
            self._column_of_statistic[oddest],
        )

    def column_names(self) -> tuple[list[str], list[str]]:
        """Of the state and the context."""
        widths = len(self.coverage.moment_map.centre), len(self.function.spec.view.context_centre)
        return column_names(self.schema, self.function.names, widths)

    @cached_property
    def _column_of_statistic(self) -> np.ndarray:
        state, context = self.column_names()
        return np.array([*state, *state, *context, ""], object)

    def _place_of_fallback(self, fallback: Any) -> int:
        fallback, labels = getattr(fallback, "value", fallback), self.labels.tolist()
        if np.ndim(fallback) or fallback not in labels:
            raise InputError(
                f"fallback is {fallback!r}; give one of the model's actions, {labels}."
            )
        return labels.index(fallback)

    def masks(self, batches: list[Populations], given: Any) -> np.ndarray | None:
        if given is not None:
            allowed = as_allowed(given, self.labels, self.schema, sum(map(len, batches)))
        elif masks := [batch.allowed for batch in batches if batch.allowed is not None]:
            allowed = np.concatenate(masks)
        else:
            return None
        if allowed.shape[1] != len(self.labels):
            raise InputError(
                f"allowed has {allowed.shape[1]} columns; give one for each of the model's "
                f"actions, {self.labels.tolist()}."
            )
        if not (possible := allowed.any(axis=1)).all():
            raise InputError(
                f"allowed[{possible.argmin()}] forbids every action; allow at least one."
            )
        return allowed
