"""The greedy policy of a fitted Q, with how sure it is of each choice."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Annotated, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mf_scale.coverage.coverage import Coverage
from mf_scale.data.actions import ActionSet
from mf_scale.data.arrays import to_numpy
from mf_scale.data.history import History
from mf_scale.data.labels import Labels, plain_action
from mf_scale.data.levers import Levers
from mf_scale.data.names import column_names
from mf_scale.data.populations import Populations
from mf_scale.data.schema import Schema
from mf_scale.dynamics.memory import StoredMemory
from mf_scale.embedding.summaries import Summaries
from mf_scale.errors import InputError
from mf_scale.fqi.iteration import FittedQ
from mf_scale.model.function import KernelFunction
from mf_scale.model.inputs import masks_of
from mf_scale.ridge.pairs import Pairs
from mf_scale.ridge.uncertainty import Uncertainty
from mf_scale.runtime.blocks import joined
from mf_scale.runtime.devices import moved_to
from mf_scale.runtime.progress import Advance, ignore
from mf_scale.storage.records import Codec, stored

NEW_POPULATION = "the population is unlike any logged"
NEW_ACTION = "the action was almost never logged for a population like this"

# These floats are stored as a tensor, because JSON has no infinity.
_FLOATS = Codec(lambda xs: torch.from_numpy(np.array(xs, float)), lambda xs: tuple(xs.tolist()))


@dataclass(frozen=True, eq=False)
class Decisions:
    """One entry per population in each field.

    Attributes:
        action: the best allowed label, or the fallback where flagged.
        margin: the best Q less the second best, or infinity if only one action is allowed. For levers,
            the second must differ in a discrete one, or by over a quarter of a dial's levels.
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


class Recalled(NamedTuple):
    """Some populations' coordinates and beliefs. Where none `is_used`, a population stands alone."""

    seen: Tensor
    beliefs: Tensor
    is_used: np.ndarray

    def take(self, rows: slice | np.ndarray) -> "Recalled":
        return Recalled(self.seen[rows], self.beliefs[rows], self.is_used[rows])

    def merged(self, remembered: Tensor, alone: Tensor) -> Tensor:
        is_used = torch.as_tensor(self.is_used, device=alone.device)
        return remembered.where(is_used.view(-1, *[1] * (alone.ndim - 1)), alone)


@stored()
@dataclass(frozen=True, eq=False)
class GreedyPolicy:
    """All that a fitted `MFFQI` keeps.

    Attributes:
        errors: the estimated error in Q after each step of the fit.
        uncertainty: None if the function's pessimism already holds it.
        stage_bounds: with a horizon, a row of `bounds` for each stage.
        memory: for acting on a history, where that helps. `function` is for a lone population.
    """

    function: KernelFunction
    labels: Labels
    bounds: Annotated[tuple[float, float], _FLOATS]
    errors: Annotated[tuple[float, ...], _FLOATS]
    coverage: Coverage
    uncertainty: Uncertainty | None
    levers: Levers | None = None
    stage_bounds: Tensor | None = None
    memory: StoredMemory | None = None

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
        regions = problem.actions.new_tensor(problem.action_set.regions)[system.logged.classes]
        logged = system.logged._replace(classes=regions)
        stages = problem.options.horizon.steps if problem.options.horizon else 0
        bounds = [problem.stage_bounds(left + 1) for left in range(stages)]
        return cls(
            function=function,
            labels=problem.labels,
            bounds=problem.bounds,
            errors=tuple(fitted.errors),
            coverage=Coverage.of(summaries, problem.steps, originals, logged, seed),
            uncertainty=None if system.pessimism else system.uncertainty(fitted.fit),
            levers=problem.action_set.levers,
            stage_bounds=torch.from_numpy(np.array(bounds)) if bounds else None,
        )

    @cached_property
    def actions(self) -> ActionSet:
        return ActionSet(self.labels, self.levers)

    @property
    def horizon(self) -> int | None:
        return None if self.stage_bounds is None else len(self.stage_bounds)

    @property
    def schema(self) -> Schema | None:
        return self.function.schema

    @property
    def remembered_actions(self) -> ActionSet | None:
        """The actions to read from a table, if its history is of any use."""
        return None if self.memory is None else self.actions

    def to(self, device: torch.device) -> "GreedyPolicy":
        function = self.function.to(device)
        uncertainty = moved_to(self.uncertainty, device)
        memory = self.memory and self.memory.to(device)
        return replace(self, function=function, uncertainty=uncertainty, memory=memory)

    def observed(
        self, batches: list[Populations], memory: Any, advance: Advance = ignore
    ) -> tuple[Tensor, Tensor]:
        """The populations' coordinates and sizes, as a filter takes them."""
        function = self.function
        blocks = function.blocks([function.feature_map], batches, memory, advance)
        seen = joined([function.spec.view(means, context) for _, (means,), context in blocks])
        return seen, seen.new_tensor(np.concatenate([batch.sizes for batch in batches]))

    def recall(
        self, batches: list[Populations], memory: Any, advance: Advance = ignore
    ) -> Recalled | None:
        """The beliefs that follow from the populations' own history, if they have one."""
        if self.memory is None or not any(batch.history for batch in batches):
            return None
        previous, actions = History.joined([(len(batch), batch.history) for batch in batches])
        seen, sizes = self.observed(batches, memory, advance)
        return Recalled(seen, self.memory.beliefs(seen, sizes, previous, actions), previous >= 0)

    def values(
        self,
        batches: list[Populations],
        memory: Any,
        advance: Advance = ignore,
        stage: np.ndarray | None = None,
        recalled: Recalled | None = None,
    ) -> Tensor:
        """(m, A) values of Q before truncation."""
        if recalled := recalled or self.recall(batches, memory, advance):
            return self._recalled_values(recalled, stage)
        return self.function(batches, memory, advance, stage)

    def _recalled_values(self, recalled: Recalled, stage: np.ndarray | None) -> Tensor:
        assert self.memory
        values = self.memory.values(recalled.beliefs, stage)
        if recalled.is_used.all():
            return values
        points = self.function.spec.points(recalled.seen)
        return recalled.merged(values, self.function.at(points, stage))

    @torch.inference_mode()
    def choose(
        self,
        batches: list[Populations],
        allowed: Any,
        memory: Any,
        advance: Advance = ignore,
        steps_left: Any = None,
        recalled: Recalled | None = None,
    ) -> tuple[np.ndarray, np.ndarray]:
        """The best actions and the Q-values, from one pass over the agents."""
        allowed, stage = self.masks(batches, allowed), self.stages(batches, steps_left)
        values = self.values(batches, memory, advance, stage, recalled)
        # Actions are ranked before truncation, which would make ties.
        ranked = np.where(True if allowed is None else allowed, to_numpy(values), -np.inf)
        best = self.labels[ranked.argmax(axis=1)]
        return self.actions.for_user(best), to_numpy(self.truncated(values, stage))

    @torch.inference_mode()
    def decide(
        self,
        batches: list[Populations],
        allowed: Any,
        memory: Any,
        fallback: Any,
        steps_left: Any,
        recalled: Recalled | None = None,
    ) -> Decisions:
        place = None if fallback is None else self._place_of_fallback(fallback)
        given = self.masks(batches, allowed), self.stages(batches, steps_left)
        maps = self.coverage.embedder, self.coverage.moment_map
        parts, recalled = [], recalled or self.recall(batches, memory)
        for rows, (embeddings, moments), context in self.function.blocks(maps, batches, memory):
            masks, stage = (None if each is None else each[rows] for each in given)
            own = recalled and recalled.take(rows)
            parts.append(self.decide_from(embeddings, moments, context, masks, stage, own))
        found = Decisions(
            *map(np.concatenate, zip(*(vars(p).values() for p in parts), strict=True))
        )
        if place is not None:
            # Where a mask forbids the fallback, the best allowed action stays.
            is_replaced = found.flagged if given[0] is None else found.flagged & given[0][:, place]
            found.action[is_replaced] = self.labels[place]
        return replace(found, action=self.actions.for_user(found.action))

    def decide_from(
        self,
        embeddings: Tensor,
        moments: Tensor,
        context: Tensor,
        allowed: np.ndarray | None,
        stage: np.ndarray | None = None,
        recalled: Recalled | None = None,
    ) -> Decisions:
        """`decide` for populations that are already summarised, in float64. It gives labels."""
        function, spec = self.function, self.function.spec
        points = spec.points(spec.view(spec.view.select(embeddings, moments), context))
        values = self._recalled_values(recalled, stage) if recalled else function.at(points, stage)
        ranked = np.where(True if allowed is None else allowed, to_numpy(values), -np.inf)
        best, second = self.best_two(ranked)
        top = np.take_along_axis(to_numpy(self.truncated(values, stage)), np.c_[best, second], 1)
        pair = torch.tensor(
            np.stack([best, second, self.actions.regions[best]]), device=values.device
        )
        deviation = _deviation(function, self.uncertainty, points, pair, stage)
        if recalled and (memory := self.memory):
            believed = memory.filter.points(recalled.beliefs)
            own = _deviation(memory.function, memory.uncertainty, believed, pair, stage)
            deviation = recalled.merged(own, deviation)
        is_new, oddest = self.coverage.are_new(embeddings, moments, context)
        described = self.coverage.descriptors(embeddings, moments, context)
        is_untried = self.coverage.are_untried(described, Pairs(points, pair[2]))
        return Decisions(
            self.labels[best],
            np.where(best == second, np.inf, top[:, 0] - top[:, 1]),
            to_numpy(deviation) * (best != second),
            is_new | is_untried,
            np.array(["", NEW_ACTION, NEW_POPULATION], object)[np.maximum(2 * is_new, is_untried)],
            self._column_of_statistic[oddest],
        )

    def best_two(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each row's best action and its best rival, or itself if no rival has a finite value."""
        best = values.argmax(axis=1)
        rivals = np.where(self.actions.are_rivals[best], values, -np.inf)
        return best, np.where(np.isfinite(rivals).any(axis=1), rivals.argmax(axis=1), best)

    def truncated(self, values: Tensor, stage: np.ndarray | None) -> Tensor:
        if stage is None or self.stage_bounds is None:
            return values.clamp(*self.bounds)
        return values.clamp(*self.stage_bounds[stage].to(values).split(1, dim=1))

    def stages(self, batches: list[Populations], steps_left: Any) -> np.ndarray | None:
        """Each population's steps left, less one."""
        if steps_left is None:
            return None
        if self.horizon is None:
            raise InputError(
                "this model has no deadline; leave steps_left out, or fit with horizon=."
            )
        left, count = to_numpy(steps_left), sum(map(len, batches))
        is_valid = left.dtype.kind in "iuf" and np.isin(left, range(1, self.horizon + 1)).all()
        if not is_valid or left.shape not in ((), (count,)):
            raise InputError(
                f"steps_left is {steps_left!r:.60}; give a whole number from 1 to the horizon, "
                f"{self.horizon}, or one for each of the {count:,} populations."
            )
        return np.broadcast_to(left, count).astype(np.int64) - 1

    def column_names(self) -> tuple[list[str], list[str]]:
        """Of the state and the context."""
        widths = len(self.coverage.moment_map.centre), len(self.function.spec.view.context_centre)
        return column_names(self.schema, self.function.names, widths)

    @cached_property
    def _column_of_statistic(self) -> np.ndarray:
        state, context = self.column_names()
        return np.array([*state, *state, *context, ""], object)

    def _place_of_fallback(self, fallback: Any) -> int:
        if (place := self.actions.place_of(fallback := plain_action(fallback))) < 0:
            raise InputError(f"fallback is {fallback!r}; give {self.actions.on_offer}.")
        return place

    def masks(self, batches: list[Populations], given: Any) -> np.ndarray | None:
        return masks_of(batches, given, self.actions, self.schema)


def _deviation(
    function: KernelFunction,
    uncertainty: Uncertainty | None,
    points: Tensor,
    pair: Tensor,
    stage: np.ndarray | None,
) -> Tensor:
    """Of the difference between two actions' values at each point."""
    uncertainty = function.pessimism.uncertainty if function.pessimism else uncertainty
    assert uncertainty is not None
    amplitude: Any = function.amplitude
    if stage is not None and function.stages and function.pessimism:
        amplitude = function.stages.amplitudes[stage]
    return amplitude * uncertainty.between(points, pair[0], pair[1])
