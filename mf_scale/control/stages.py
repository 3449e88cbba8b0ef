"""The stages of a fit, from the log to a policy."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np
import torch

from mf_scale.control.behaviour import UNVARIED, Variation
from mf_scale.control.comparisons import Compared, Comparisons
from mf_scale.control.features import AgentFeatures
from mf_scale.control.improving import Improvement
from mf_scale.control.limits import Limits
from mf_scale.control.model import FEWEST_STEPS, FlowModel, Interference, Modelled
from mf_scale.control.planning import Planned
from mf_scale.control.policy import AgentPolicy
from mf_scale.control.sample import Sample, own_share
from mf_scale.control.search import EVALUATIONS
from mf_scale.control.sums import RewardUnits, StepSums, sum_steps
from mf_scale.coverage.tally import Tally
from mf_scale.data.agents import AgentTransitions
from mf_scale.data.arrays import require_squarable, to_numpy
from mf_scale.parallel.job import Job
from mf_scale.runtime.memory import Budget
from mf_scale.runtime.progress import Advance
from mf_scale.storage import Tree
from mf_scale.storage.checkpoint import Checkpoint
from mf_scale.storage.records import stored

Result = TypeVar("Result")

_ROUNDING = 1e-4  # Of sums that were saved from float32 products.


@stored()
class Scaling(NamedTuple):
    features: AgentFeatures
    units: RewardUnits


class Fitted(NamedTuple):
    """A policy, and what its warnings are made from."""

    policy: AgentPolicy
    variation: Variation
    counts: np.ndarray


@dataclass(kw_only=True)
class ControlStages:
    """Each agent is read once, and those of the `sample` once more. The ranks divide the steps."""

    data: AgentTransitions
    sample: Sample
    gamma: float
    limits: Limits
    leaving: float | str
    seed: int
    memory: Budget
    job: Job
    checkpoint: Checkpoint

    def run(self) -> Fitted:
        data, states, agents = self.data, self.data.states, self.sample.agents.states
        limits = self.limits.for_size(float(np.median(states.sizes * states.mean_weights())))
        limits.cap(
            agents, np.full(len(agents), 1 / len(agents))
        )  # Refuses limits that cannot be kept.
        self._scaling = self._on_leader("features", Scaling, lambda _: self._scale())
        modelled, variation, planned = None, UNVARIED, None
        if self.gamma or len(data) >= FEWEST_STEPS:
            modelled = self._modelled()
            variation = self._on_leader("variation", Variation, lambda _: self._variation())
        comparisons = Comparisons(
            data=data,
            sample=self.sample,
            features=self._scaling.features,
            units=self._scaling.units,
            modelled=modelled,
            gamma=self.gamma,
            limits=self.limits,
            seed=self.seed,
            device=self.memory.device,
        )
        compared = self._on_leader("effects", Compared, lambda _: comparisons.run(self.leaving))
        if modelled and (self.gamma or modelled.model.is_coupled or compared.effects is None):
            improvement = Improvement(
                modelled=modelled, comparisons=comparisons, compared=compared, limits=limits
            )
            planned = self._on_leader("plan", Planned, improvement.run, EVALUATIONS)
        policy = AgentPolicy(
            features=self._scaling.features,
            units=self._scaling.units,
            gamma=self.gamma,
            limits=self.limits,
            leaving=compared.leaving,
            effects=compared.effects,
            planned=planned,
            labels=data.labels,
            schema=states.schema,
            names=states.names,
            tally=Tally.of(data, states, data.labels),
        )
        return Fitted(policy, variation, compared.counts)

    def _modelled(self) -> Modelled:
        sampled, features = len(self.sample.steps), self._scaling.features
        self._sums = sums = self._on_all("embed", StepSums, self._embed, sampled)
        if self.checkpoint.folder is not None:
            self.job.ranks.broadcast(self._confirm_sums)
        interference = self._on_leader(
            "coupling",
            Interference,
            lambda _: Interference.fit(sums, features, self.data.has_agent_rewards),
        )
        model = self._on_all(
            "flow", FlowModel, partial(self._flow, interference), len(self.data) - sampled
        )
        return Modelled(sums, interference, model)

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
        return Scaling(
            AgentFeatures.fit(agents, len(data.labels), self.gamma, own_share(data)), units
        )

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

    def _flow(self, interference: Interference, advance: Advance) -> FlowModel:
        equations = interference.equations(self._sums)
        if not self.job.ranks.is_leader:
            equations.zero_()  # The sampled steps count once.
        others = np.delete(np.arange(len(self.data)), self.sample.steps)
        for found in self._own_sums(others, advance):
            equations += interference.equations(found)
        return interference.model(self.job.ranks.reduce(equations), self._scaling.features)

    def _variation(self) -> Variation:
        episodes = None if self.data.episodes is None else self.data.episodes[self.sample.steps]
        return Variation.of(self._sums, self._scaling.features, episodes)
