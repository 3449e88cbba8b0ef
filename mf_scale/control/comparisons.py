"""What a fit learns by comparing single agents."""

from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mf_scale.control.effects import OwnEffects, logged_chances
from mf_scale.control.features import AgentFeatures
from mf_scale.control.leaving import reward_after_leaving
from mf_scale.control.limits import Limits
from mf_scale.control.model import Modelled
from mf_scale.control.returns import Returns
from mf_scale.control.sample import Sample, decisions, own_share
from mf_scale.control.sums import RewardUnits
from mf_scale.data.agents import AgentRows, AgentTransitions
from mf_scale.data.arrays import to_floats
from mf_scale.runtime.devices import CPU, moved_to
from mf_scale.storage.records import stored


@stored()
class Compared(NamedTuple):
    """The first two are as in `AgentPolicy`. `counts` are the rows that each action had."""

    effects: OwnEffects | None
    leaving: float | None
    counts: np.ndarray


@dataclass(frozen=True, eq=False, kw_only=True)
class Comparisons:
    """`modelled` is None for a trial, in which a return is just the reward."""

    data: AgentTransitions
    sample: Sample
    features: AgentFeatures
    units: RewardUnits
    modelled: Modelled | None
    gamma: float
    limits: Limits
    seed: int
    device: torch.device

    def run(self, option: float | str) -> Compared:
        """`option` is the user's `leaving`."""
        rows, (origin, scale) = self.rows, self.units
        counts = np.bincount(rows.actions, minlength=len(self.data.labels))
        leaving = reward_after_leaving(option, rows, self.features, origin) if self.gamma else None
        if not self.data.has_agent_rewards:
            return Compared(None, leaving, counts)
        if self.modelled is None:
            return Compared(self.effects_on(torch.from_numpy(rows.rewards)), leaving, counts)
        returns = self.returns(self.modelled)
        values = returns.values(None if leaving is None else (leaving - origin) / scale)
        gone = None if leaving is None else -self.gamma * float(values[0])
        effects = self.effects_on(returns.of(rows, returns.worth(values), gone))
        return Compared(effects, leaving, counts)

    @cached_property
    def rows(self) -> AgentRows:
        # What the others did to an agent is known only at the sampled steps.
        is_coupled = self.modelled and self.modelled.model.is_coupled
        steps = self.sample.steps if is_coupled else np.arange(len(self.data))
        return self._in_units(decisions(self.data, steps, self.seed))

    @cached_property
    def pilot(self) -> Tensor:
        """The features of the sample's agents."""
        return self.features(to_floats(self.sample.agents.states))

    def effects_on(self, outcomes: Tensor) -> OwnEffects:
        """The actions' effects on a number for each of the `rows`."""
        agents, actions = self.sample.agents, len(self.data.labels)
        effects = OwnEffects.fit(
            self.rows,
            *moved_to((outcomes, self.features), self.device),
            chances=self._chances,
            reference=self.limits.reference(
                self.data.labels, np.bincount(agents.actions, minlength=actions)
            ),
            features_for=partial(AgentFeatures.of, agents, own_share(self.data)),
        )
        return moved_to(effects, CPU)

    def returns(self, modelled: Modelled) -> Returns:
        return Returns(
            model=modelled.model,
            features=self.features,
            steps=self.sample.steps,
            joints=modelled.interference.calibration(modelled.sums).joint,
            pilot=self._in_units(self.sample.agents),
            own=self.pilot,
            gamma=self.gamma,
        )

    @cached_property
    def _chances(self) -> Tensor:
        features = moved_to(self.features, self.device)
        return logged_chances(self.rows, features, len(self.data.labels))

    def _in_units(self, rows: AgentRows) -> AgentRows:
        origin, scale = self.units
        return rows._replace(rewards=(rows.rewards.astype(np.float64) - origin) / scale)
