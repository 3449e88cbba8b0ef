"""The stages of a fit, from the log to a policy."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np
import torch

from mf_scale.control.behaviour import UNVARIED, Variation, logging_rule
from mf_scale.control.effects import OwnEffects
from mf_scale.control.features import AgentFeatures
from mf_scale.control.leaving import reward_after_leaving
from mf_scale.control.limits import Limits
from mf_scale.control.model import FEWEST_STEPS, Effects, FlowModel
from mf_scale.control.particles import Particles
from mf_scale.control.planning import Planned, Planner
from mf_scale.control.policy import AgentPolicy
from mf_scale.control.returns import OwnReturns
from mf_scale.control.rule import Outline
from mf_scale.control.sample import Sample, decisions
from mf_scale.control.search import EVALUATIONS, Search
from mf_scale.control.sums import RewardUnits, StepSums, sum_steps
from mf_scale.coverage.tally import Tally
from mf_scale.data.agents import AgentRows, AgentTransitions
from mf_scale.data.arrays import require_squarable, to_floats, to_numpy
from mf_scale.parallel.job import Job
from mf_scale.ridge.algebra import least_squares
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


@stored()
class Learned(NamedTuple):
    """What comparisons of single agents show. `counts` are the rows that they had for each action."""

    effects: OwnEffects | None
    leaving: float | None
    counts: np.ndarray
    variation: Variation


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

    def run(self) -> tuple[AgentPolicy, Learned]:
        data, planned, agents = self.data, None, self.sample.agents
        # Limits that the log itself cannot keep are refused before any work.
        self._limits = self.limits.for_size(
            float(np.median(data.states.sizes * data.states.mean_weights()))
        )
        self._limits.cap(agents.states, np.full(len(agents.states), 1 / len(agents.states)))
        self._scaling = self._on_leader("features", Scaling, lambda _: self._scale())
        self._model = self._population() if self.gamma or len(data) >= FEWEST_STEPS else None
        self._learned = self._on_leader("effects", Learned, lambda _: self._learn())
        if self._model and (self.gamma or self._model.is_coupled or not data.has_agent_rewards):
            planned = self._on_leader(
                "plan", Planned, partial(self._plan, self._model), EVALUATIONS
            )
        policy = AgentPolicy(
            features=self._scaling.features,
            units=self._scaling.units,
            gamma=self.gamma,
            limits=self.limits,
            leaving=self._learned.leaving,
            effects=self._learned.effects,
            planned=planned,
            labels=data.labels,
            schema=data.states.schema,
            names=data.states.names,
            tally=Tally.of(data, data.states, data.labels),
        )
        return policy, self._learned

    def _population(self) -> FlowModel:
        sampled = len(self.sample.steps)
        self._sums = self._on_all("embed", StepSums, self._embed, sampled)
        if self.checkpoint.folder is not None:
            self.job.ranks.broadcast(self._confirm_sums)
        self._effects = self._on_leader("coupling", Effects, lambda _: self._effects_in(self._sums))
        return self._on_all("flow", FlowModel, self._flow, len(self.data) - sampled)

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
            AgentFeatures.fit(agents, len(data.labels), self.gamma, self._own_share), units
        )

    @property
    def _own_share(self) -> float:
        return float(np.mean(1 / self.data.states.sizes))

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

    def _effects_in(self, sums: StepSums) -> Effects:
        return Effects.fit(sums, self._scaling.features, self.data.has_agent_rewards)

    def _flow(self, advance: Advance) -> FlowModel:
        equations = self._effects.equations(self._sums)
        if not self.job.ranks.is_leader:
            equations.zero_()  # The sampled steps count once.
        others = np.delete(np.arange(len(self.data)), self.sample.steps)
        for found in self._own_sums(others, advance):
            equations += self._effects.equations(found)
        return self._effects.model(self.job.ranks.reduce(equations), self._scaling.features)

    def _learn(self) -> Learned:
        data, (features, units), model = self.data, self._scaling, self._model
        # What the others did to an agent is known only at the sampled steps.
        steps = self.sample.steps if model and model.is_coupled else np.arange(len(data))
        rows, effects, variation = self._in_units(decisions(data, steps, self.seed)), None, UNVARIED
        counts = np.bincount(rows.actions, minlength=len(data.labels))
        leaving = (
            reward_after_leaving(self.leaving, rows, features, units.origin) if self.gamma else None
        )
        if model:
            episodes = None if data.episodes is None else data.episodes[self.sample.steps]
            variation = Variation.of(self._sums, features, episodes)
        if data.has_agent_rewards:
            returns = torch.from_numpy(rows.rewards)
            if model:
                gone = None if leaving is None else (leaving - units.origin) / units.scale
                returns = self._returns(model, self._effects).of(rows, gone)
            features_for = partial(AgentFeatures.of, self.sample.agents, self._own_share)
            reference = self.limits.reference(
                np.bincount(self.sample.agents.actions, minlength=len(counts))
            )
            effects = OwnEffects.fit(rows, returns, features, len(counts), reference, features_for)
        return Learned(effects, leaving, counts, variation)

    def _in_units(self, rows: AgentRows) -> AgentRows:
        origin, scale = self._scaling.units
        return rows._replace(rewards=(rows.rewards.astype(np.float64) - origin) / scale)

    def _returns(self, model: FlowModel, effects: Effects) -> OwnReturns:
        return OwnReturns(
            model=model,
            features=self._scaling.features,
            steps=self.sample.steps,
            joints=effects.calibration(self._sums).joint,
            pilot=self._in_units(self.sample.agents),
            gamma=self.gamma,
        )

    def _plan(self, model: FlowModel, advance: Advance) -> Planned:
        features, agents, states = self._scaling.features, self.sample.agents, self.data.states
        starts = self._sums.joint.sum(1)
        outline = Outline.fit(starts, features.broad)
        outlines = outline(starts)[np.searchsorted(self.sample.steps, agents.steps)]
        logged = logging_rule(agents, features, outlines, len(self.data.labels))
        usual = outline.applied(logged, starts.mean(0, keepdim=True))[0]
        chances = (features(to_floats(agents.states)) @ usual.T).softmax(1)

        def planner_in(model: FlowModel, effects: Effects) -> Planner:
            if own := self._learned.effects:
                model = self._returns(model, effects).matched(own, chances)
            noise = float(np.median(states.sizes)) ** -0.5
            return Planner(
                model=model, outline=outline, logged=logged, gamma=self.gamma, noise=noise
            )

        planners = [planner_in(*each) for each in [(model, self._effects), *self._halves(model)]]
        particles = Particles.of(agents.states, features)
        cap = self._limits.cap(particles.states, particles.shares.numpy())
        weights = Search(
            planner=planners[0],
            starts=starts,
            particles=particles,
            cap=cap,
            seed=self.seed,
            advance=advance,
        ).best()
        probes = starts[pick_rows(len(starts), _PROBES, self.seed)]
        gains = tuple(float(each.gain(weights, probes, particles, cap).mean()) for each in planners)
        by_probe = torch.stack([each.effects(probes, particles)[1] for each in planners], dim=1)
        on_others = least_squares(outline(probes), by_probe.flatten(1), 1e-3).unflatten(
            1, by_probe.shape[1:]
        )
        return Planned(planners[0], weights, self._limits.budget, gains, on_others.contiguous())

    def _halves(self, model: FlowModel) -> Iterator[tuple[FlowModel, Effects]]:
        """They check the effects on others, so a model without any needs none."""
        middle = len(self.sample.steps) // 2
        for steps in (slice(middle), slice(middle, None)) if model.is_coupled else ():
            half = self._sums.take(steps)
            effects = self._effects_in(half)
            yield effects.model(effects.equations(half), self._scaling.features), effects
