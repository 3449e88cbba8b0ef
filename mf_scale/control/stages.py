"""The stages of a fit, from the log to a planned rule."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from mf_scale.control.behaviour import Variation, logging_rule
from mf_scale.control.crowding import nearness
from mf_scale.control.features import AgentFeatures
from mf_scale.control.model import Effects, FlowModel
from mf_scale.control.particles import Particles
from mf_scale.control.planning import EVALUATIONS, Planned, Planner
from mf_scale.control.rule import Cap, Outline
from mf_scale.control.sample import Sample
from mf_scale.control.sums import RewardUnits, StepSums, sum_steps
from mf_scale.data.agents import AgentTransitions
from mf_scale.data.arrays import require_squarable, to_numpy
from mf_scale.parallel.job import Job
from mf_scale.runtime.memory import Budget
from mf_scale.runtime.progress import Advance
from mf_scale.runtime.sampling import pick_rows
from mf_scale.storage import Tree
from mf_scale.storage.checkpoint import Checkpoint
from mf_scale.storage.records import stored

Result = TypeVar("Result")

_PROBES = 64
_ROUNDING = 1e-4  # Of sums that were saved from float32 products.


@stored()
class Scaling(NamedTuple):
    features: AgentFeatures
    units: RewardUnits


@dataclass(kw_only=True)
class ControlStages:
    """Each agent is read once, and those of the `sample` once more. The ranks divide the steps."""

    data: AgentTransitions
    sample: Sample
    gamma: float
    cap: Cap | None
    seed: int
    memory: Budget
    job: Job
    checkpoint: Checkpoint

    def run(self) -> tuple[Scaling, Planned]:
        sampled = len(self.sample.steps)
        self._scaling = self._on_leader("features", Scaling, lambda _: self._scale())
        self._sums = self._on_all("embed", StepSums, self._embed, sampled)
        if self.checkpoint.folder is not None:
            self.job.ranks.broadcast(self._confirm_sums)
        self._effects = self._on_leader("coupling", Effects, lambda _: self._effects_in(self._sums))
        self._model = self._on_all("flow", FlowModel, self._flow, len(self.data) - sampled)
        return self._scaling, self._on_leader("plan", Planned, self._plan, EVALUATIONS)

    def _on_leader(
        self,
        name: str,
        kind: type[Result],
        stage: Callable[[Advance], Result],
        total: int | None = None,
    ) -> Result:
        with self.job.stage(name, total) as advance:
            saved = self.job.recall(self.checkpoint, name, kind)
            return saved or self.job.share(self.checkpoint, name, kind, lambda: stage(advance))

    def _on_all(
        self, name: str, kind: type[Result], stage: Callable[[Advance], Result], total: int
    ) -> Result:
        with self.job.stage(name, total) as advance:
            if saved := self.job.recall(self.checkpoint, name, kind):
                return saved
            result = stage(advance)
            return self.job.share(self.checkpoint, name, kind, lambda: result)

    def _scale(self) -> Scaling:
        data, agents = self.data, self.sample.agents
        rewards = agents.rewards if data.has_agent_rewards else to_numpy(data.rewards)
        rewards = rewards.astype(np.float64)
        require_squarable("rewards", rewards)
        units = RewardUnits(float(rewards.mean()), float(rewards.std()) or 1.0)
        own_share = float(np.mean(1 / data.states.sizes))
        return Scaling(AgentFeatures.fit(agents, len(data.labels), self.gamma, own_share), units)

    def _own_sums(self, steps: np.ndarray, advance: Advance) -> Iterator[StepSums]:
        ranks = self.job.ranks
        own = steps[ranks.part_of(len(steps))]
        for found in sum_steps(self.data, own, *self._scaling, self.memory):
            yield found
            advance(ranks.size * len(found.counts))

    def _embed(self, advance: Advance) -> StepSums:
        steps, features, actions = self.sample.steps, self._scaling.features, len(self.data.labels)
        width, first = features.width, self.job.ranks.part_of(len(steps)).start
        by_action = actions, width, width
        shapes = (actions, width), by_action, by_action, (width, width), (), ()
        tables = [features.centre.new_zeros(len(steps), *each) for each in shapes]
        for found in self._own_sums(steps, advance):
            for table, part in zip(tables, found, strict=True):
                table[first : first + len(part)] = part
            first += len(found.counts)
        return StepSums(*map(self.job.ranks.reduce, tables))

    def _confirm_sums(self) -> Tree:
        """Refuse sums from another log, if their file cannot tell. The plain columns are quick to sum."""
        if self.checkpoint.unchecked:
            features, units = self._scaling
            plain = features.smoothest(0)
            linear = replace(
                features, centres=features.centres[:0], whitening=features.whitening[plain, plain]
            )
            parts = sum_steps(self.data, self.sample.steps, linear, units, self.memory)
            for old, new in zip(self._sums, map(torch.cat, zip(*parts, strict=True)), strict=True):
                if not new.allclose(old[*map(slice, new.shape)], _ROUNDING, _ROUNDING):
                    raise self.checkpoint.refusal("the data's cells")
        return {}

    @cached_property
    def _kernels(self) -> Tensor:
        return nearness(self.sample.agents, self._scaling.features)

    def _effects_in(self, sums: StepSums) -> Effects:
        return Effects.fit(sums, self._scaling.features, self._kernels, self.data.has_agent_rewards)

    def _flow(self, advance: Advance) -> FlowModel:
        equations = self._effects.equations(self._sums)
        if not self.job.ranks.is_leader:
            equations.zero_()  # The sampled steps count once.
        others = np.delete(np.arange(len(self.data)), self.sample.steps)
        for found in self._own_sums(others, advance):
            equations += self._effects.equations(found)
        return self._effects.model(self.job.ranks.reduce(equations), self._scaling.features)

    def _plan(self, advance: Advance) -> Planned:
        features, agents = self._scaling.features, self.sample.agents
        starts = self._sums.joint.sum(1)
        outline = Outline.fit(starts, features.broad)
        outlines = outline(starts)[np.searchsorted(self.sample.steps, agents.steps)]
        planner = Planner(
            model=self._model,
            outline=outline,
            logged=logging_rule(agents, features, outlines, len(self.data.labels)),
            gamma=self.gamma,
            cap=self.cap,
            noise=float(np.median(self.data.states.sizes)) ** -0.5,
        )
        particles = Particles.of(agents.states, features)
        weights = planner.improve(starts, particles, self.seed, advance)
        probes = starts[pick_rows(len(starts), _PROBES, self.seed)]
        gains = tuple(
            replace(planner, model=model).gain(weights, probes, particles)
            for model in (self._model, *self._models_of_halves())
        )
        episodes = None if self.data.episodes is None else self.data.episodes[self.sample.steps]
        variation = Variation.of(self._sums, features, episodes)
        return Planned(planner=planner, weights=weights, variation=variation, gains=gains)

    def _models_of_halves(self) -> Iterator[FlowModel]:
        middle = len(self.sample.steps) // 2
        for steps in slice(middle), slice(middle, None):
            half = self._sums.take(steps)
            effects = self._effects_in(half)
            yield effects.model(effects.equations(half), self._scaling.features)
