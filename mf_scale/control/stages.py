"""The stages of a fit, from the log to a planned rule."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property, partial
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from mf_scale.control.behaviour import Variation, fit_rule
from mf_scale.control.crowding import nearness
from mf_scale.control.effects import Effects
from mf_scale.control.features import AgentFeatures
from mf_scale.control.model import FlowModel
from mf_scale.control.particles import Particles
from mf_scale.control.planning import EVALUATIONS, Planner
from mf_scale.control.rule import Cap, Outline
from mf_scale.control.sums import RewardUnits, StepSums, step_bytes, sum_steps
from mf_scale.data.agents import ALL_CELLS, AgentRows, AgentTransitions, read_states
from mf_scale.data.arrays import require_squarable, to_floats, to_numpy
from mf_scale.data.populations import Populations
from mf_scale.errors import InputError
from mf_scale.parallel.job import Job
from mf_scale.runtime.memory import Budget
from mf_scale.runtime.progress import Advance
from mf_scale.runtime.sampling import pick_rows
from mf_scale.storage import Tree
from mf_scale.storage.checkpoint import Checkpoint
from mf_scale.storage.records import stored

Result = TypeVar("Result")

STAGE = "control"  # The folder within a checkpoint.
_FEWEST_STEPS, _FEWEST_RUNS, _MOST_COLUMNS = 20, 5, 100
_SAMPLED_STEPS, _SAMPLE_BYTES, _COPIES = (400, 2048), 2**28, 3
_PILOT_ROWS, _RULE_ROWS, _PROBES, _CURVED = 2**15, 2**14, 64, 8
_ROUNDING = 1e-4  # Of sums that were saved from float32 products.


@stored()
class Scaling(NamedTuple):
    features: AgentFeatures
    units: RewardUnits


@stored()
class Planned(NamedTuple):
    """`gains` are over the logging rule: in the fitted model, and in those of each half of the log."""

    planner: Planner
    weights: Tensor
    variation: Variation
    gains: tuple[float, ...]


class Fit:
    """Each agent is read once, and a pilot sample once more. The ranks divide the steps."""

    def __init__(
        self, data: AgentTransitions, budget: Budget, seed: int, job: Job, checkpoint: Checkpoint
    ) -> None:
        _require_fittable(data, budget)
        self._data = data
        self._budget = budget
        self._seed = seed
        self._job = job
        self._checkpoint = checkpoint
        self._steps = sampled_steps(data, seed)
        self.sample = data.read(pilot_rows(data.states, self._steps, seed))
        if np.count_nonzero(self.sample.stays) < _FEWEST_STEPS:
            raise InputError(
                "hardly any agent is seen at two consecutive steps; follow the same agents over time."
            )

    def run(self, gamma: float, cap: Cap | None) -> tuple[Scaling, Planned]:
        data, steps = self._data, self._steps
        scaling = partial(_scaling, data, self.sample, gamma)
        if self._job.has_saved(STAGE, "embed"):
            self._scaling = self._on_leader("features", Scaling, lambda _: scaling())
        else:  # Nothing rests on saved features, and nothing could confirm those of an older file.
            with self._job.stage("features"):
                self._scaling = self._job.share(self._checkpoint, "features", Scaling, scaling)
        sums = self._on_all("embed", StepSums, len(steps), self._gathered)
        self._job.ranks.broadcast(lambda: self._confirmed(sums))
        effects = self._on_leader("coupling", Effects, lambda _: self._effects(sums))
        model = self._on_all(
            "flow",
            FlowModel,
            len(data) - len(steps),
            lambda advance: self._flow(sums, effects, advance),
        )
        planned = self._on_leader(
            "plan",
            Planned,
            lambda advance: self._plan(model, sums, gamma, cap, advance),
            EVALUATIONS,
        )
        return self._scaling, planned

    def _on_leader(
        self,
        name: str,
        kind: type[Result],
        stage: Callable[[Advance], Result],
        total: int | None = None,
    ) -> Result:
        with self._job.stage(name, total) as advance:
            saved = self._job.recall(self._checkpoint, name, kind)
            return saved or self._job.share(self._checkpoint, name, kind, lambda: stage(advance))

    def _on_all(
        self, name: str, kind: type[Result], total: int, stage: Callable[[Advance], Result]
    ) -> Result:
        with self._job.stage(name, total) as advance:
            if saved := self._job.recall(self._checkpoint, name, kind):
                return saved
            result = stage(advance)
            return self._job.share(self._checkpoint, name, kind, lambda: result)

    def _own_sums(self, steps: np.ndarray, advance: Advance) -> Iterator[StepSums]:
        ranks = self._job.ranks
        for found in sum_steps(
            self._data, steps[ranks.part_of(len(steps))], *self._scaling, self._budget
        ):
            yield found
            advance(ranks.size * len(found.counts))

    def _gathered(self, advance: Advance) -> StepSums:
        count, features, actions = len(self._steps), self._scaling.features, len(self._data.labels)
        width, first = features.width, self._job.ranks.part_of(count).start
        shapes = (actions, width), *[(actions, width, width)] * 2, (width, width), (), ()
        tables = [features.centre.new_zeros(count, *each) for each in shapes]
        for found in self._own_sums(self._steps, advance):
            for table, part in zip(tables, found, strict=True):
                table[first : first + len(part)] = part
            first += len(found.counts)
        return StepSums(*map(self._job.ranks.reduce, tables))

    def _confirmed(self, saved: StepSums) -> Tree:
        """Refuse sums from another log, if their file cannot tell. The plain columns are quick to sum."""
        if ALL_CELLS in self._checkpoint.unchecked:
            features, units = self._scaling
            plain = features.smoothest(0)
            linear = replace(
                features, centres=features.centres[:0], whitening=features.whitening[plain, plain]
            )
            parts = sum_steps(self._data, self._steps, linear, units, self._budget)
            for old, new in zip(saved, map(torch.cat, zip(*parts, strict=True)), strict=True):
                if not new.allclose(old[*map(slice, new.shape)], _ROUNDING, _ROUNDING):
                    raise self._checkpoint.refusal(ALL_CELLS)
        return {}

    @cached_property
    def _kernels(self) -> Tensor:
        return nearness(self.sample, self._scaling.features)

    def _effects(self, sums: StepSums) -> Effects:
        return Effects.fit(
            sums, self._scaling.features, self._kernels, self._data.has_agent_rewards
        )

    def _flow(self, sums: StepSums, effects: Effects, advance: Advance) -> FlowModel:
        equations = effects.equations(sums) * self._job.ranks.is_leader
        for found in self._own_sums(np.delete(np.arange(len(self._data)), self._steps), advance):
            equations += effects.equations(found)
        return effects.model(self._job.ranks.reduce(equations), self._scaling.features)

    def _planner(self, model: FlowModel, starts: Tensor, gamma: float, cap: Cap | None) -> Planner:
        sample, features = self.sample, self._scaling.features
        outline = Outline.fit(starts, features.smoothest(_CURVED))
        outlines = outline(starts)[np.searchsorted(self._steps, sample.steps)]
        logged = _logging_rule(sample, features, outlines, len(self._data.labels))
        noise = float(np.median(self._data.states.sizes)) ** -0.5
        return Planner(model, outline, logged, gamma, cap, noise)

    def _plan(
        self, model: FlowModel, sums: StepSums, gamma: float, cap: Cap | None, advance: Advance
    ) -> Planned:
        features, starts = self._scaling.features, sums.joint.sum(1)
        planner = self._planner(model, starts, gamma, cap)
        particles = Particles.of(self.sample.states, features)
        weights, models = planner.improve(starts, particles, self._seed, advance), [model]
        for rows in (slice(len(starts) // 2), slice(len(starts) // 2, None)):
            effects = self._effects(half := StepSums(*(each[rows] for each in sums)))
            models.append(effects.model(effects.equations(half), features))
        probes = starts[pick_rows(len(starts), _PROBES, self._seed)]
        planners = (replace(planner, model=each) for each in models)
        gains = (
            each.values(weights, probes, particles) - each.values(each.logged, probes, particles)
            for each in planners
        )
        return Planned(
            planner,
            weights,
            Variation.of(sums, features, self._runs()),
            tuple(float(each.mean()) for each in gains),
        )

    def _runs(self) -> np.ndarray:
        """A number for each sampled step's episode. If those are few, for its stretch of the log."""
        if (episodes := self._data.episodes) is not None:
            found, runs = np.unique(episodes[self._steps], return_inverse=True)
            if len(found) >= _FEWEST_RUNS:
                return runs
        return np.arange(len(self._steps)) * _FEWEST_RUNS // len(self._steps)


def sampled_steps(data: AgentTransitions, seed: int) -> np.ndarray:
    """Their sums are all kept."""
    count = int(np.clip(_SAMPLE_BYTES // _step_bytes(data), *_SAMPLED_STEPS))
    return np.sort(pick_rows(len(data), count, seed))


def _step_bytes(data: AgentTransitions) -> int:
    columns = data.states.width + len(data.states.context_names)
    return step_bytes(AgentFeatures.most_width(columns), len(data.labels))


def _require_fittable(data: AgentTransitions, budget: Budget) -> None:
    columns, actions = data.states.width + len(data.states.context_names), len(data.labels)
    if len(data) < _FEWEST_STEPS:
        raise InputError(f"data has {len(data)} steps; log {_FEWEST_STEPS} or more.")
    if actions < 2:
        raise InputError(f"every agent got {data.labels[0].item()!r}; log at least two actions.")
    if columns > _MOST_COLUMNS:
        raise InputError(
            f"an agent has {columns} columns, and the limit is {_MOST_COLUMNS}; leave some out."
        )
    size = _COPIES * len(sampled_steps(data, 0)) * _step_bytes(data)
    budget.require(size, "a sample of the steps", "use fewer columns or actions")


def pilot_rows(states: Populations, steps: np.ndarray, seed: int) -> np.ndarray:
    """Agents of those steps in random order. Each step is equally likely, and agents go by weight."""
    rng = np.random.default_rng([seed, 20])
    owners = rng.choice(steps, _PILOT_ROWS)
    rows = np.unique(states.offsets[owners] + rng.integers(states.sizes[owners]))
    owners, _, weights = read_states(states, rows)
    weights = weights / states.mean_weights()[owners]
    order = np.argsort(rng.exponential(size=len(rows)) / (weights + 1e-300))
    return rows[order[: np.count_nonzero(weights)]]


def _scaling(data: AgentTransitions, sample: AgentRows, gamma: float) -> Scaling:
    rewards = (sample.rewards if data.has_agent_rewards else to_numpy(data.rewards)).astype(
        np.float64
    )
    require_squarable("rewards", rewards)
    units = RewardUnits(float(rewards.mean()), float(rewards.std()) or 1.0)
    own_share = float(np.mean(1 / data.states.sizes))
    return Scaling(AgentFeatures.fit(sample, len(data.labels), gamma, own_share), units)


def _logging_rule(
    sample: AgentRows, features: AgentFeatures, outlines: Tensor, actions: int
) -> Tensor:
    """In the planner's form. The population shifts all its agents' logits alike."""
    rows = slice(_RULE_ROWS)
    design = torch.cat([features(to_floats(sample.states[rows])), outlines[rows, 1:]], dim=1)
    found = fit_rule(design, torch.from_numpy(sample.actions[rows]), actions)
    weights = found.new_zeros(outlines.shape[1] + 1, actions, features.width)
    weights[0], weights[1:-1, :, 0] = found[:, : features.width], found[:, features.width :].T
    return weights
