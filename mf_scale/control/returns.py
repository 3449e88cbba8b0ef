"""An agent's own discounted return under the logging rule, apart from what the others do to it."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from mf_scale.control.effects import OwnEffects
from mf_scale.control.features import AgentFeatures
from mf_scale.control.model import FlowModel, horizon
from mf_scale.data.agents import AgentRows
from mf_scale.data.arrays import to_floats
from mf_scale.ridge.algebra import least_squares
from mf_scale.runtime.blocks import spans

_AT_ONCE, _STEPS_AT_ONCE, _RIDGE = 2**12, 64, 1e-4


@dataclass(frozen=True, eq=False, kw_only=True)
class OwnReturns:
    """The `joints` are the embeddings of the sorted `steps`. Rewards are in the model's units.

    Attributes:
        pilot: a fair sample of the agents.
    """

    model: FlowModel
    features: AgentFeatures
    steps: np.ndarray
    joints: Tensor
    pilot: AgentRows
    gamma: float

    def of(self, rows: AgentRows, leaving: float | None) -> Tensor:
        """Each row's reward plus the value of where it led, as if the others had done as usual.

        `leaving` is the reward per step of one who has left. If it is None, they are taken to stay.
        """
        later = self.gamma * self._values(leaving)
        worth = torch.cat([later.new_ones(1), later[1:]])  # The reward takes the constant's place.
        by_step = torch.cat(
            [self.model.at(each) @ worth for each in self.joints.split(_STEPS_AT_ONCE)]
        )
        usual, found = self._usual @ worth, []
        for span in spans(len(rows.steps), _AT_ONCE):
            part = AgentRows(*(each[span] for each in rows))
            own, stays = self.features(to_floats(part.states)), torch.from_numpy(part.stays)
            reached = self.features(to_floats(np.nan_to_num(part.next_states))) @ later
            gone = self._expected(own, part.actions) @ later if leaving is None else 0.0
            returns = torch.from_numpy(part.rewards) + reached.where(stays, gone)
            if self.model.is_coupled:
                felt = by_step[np.searchsorted(self.steps, part.steps), part.actions]
                returns -= (own * (felt - usual[part.actions])).sum(1)
            found.append(returns)
        return torch.cat(found)

    def matched(self, effects: OwnEffects, chances: Tensor) -> FlowModel:
        """The model, with rewards that give each action the own effect in `effects`.

        The changes average zero under the pilot's logging `chances`, so no state's value changes.
        """
        later = self.gamma * self._values(None)
        modelled = self._own @ (self._usual @ torch.cat([later.new_ones(1), later[1:]])).T
        changes = effects(to_floats(self.pilot.states)) - effects.doubts - modelled
        changes -= (changes * chances).sum(1, keepdim=True)
        weights = self.model.weights.clone()
        weights[:, 0, 0] += least_squares(self._own, changes, _RIDGE).T.flatten()
        return replace(self.model, weights=weights)

    @cached_property
    def _own(self) -> Tensor:
        return self.features(to_floats(self.pilot.states))

    @cached_property
    def _usual(self) -> Tensor:
        parts = (self.model.at(each).sum(0) for each in self.joints.split(_STEPS_AT_ONCE))
        return torch.stack(list(parts)).sum(0) / len(self.joints)

    def _outcomes(self, own: Tensor, actions: np.ndarray) -> Tensor:
        outcomes = torch.empty_like(own)
        for action, weights in enumerate(self._usual):
            outcomes[actions == action] = own[actions == action] @ weights
        return outcomes

    def _expected(self, own: Tensor, actions: np.ndarray) -> Tensor:
        """The next features of those who stay."""
        return torch.nn.functional.pad(self._outcomes(own, actions)[:, 1:], (1, 0), value=1.0)

    def _values(self, leaving: float | None) -> Tensor:
        """Weights on the features that give a state's value, over that of having left."""
        own, pilot = self._own, self.pilot
        rewards, reached = (
            self._outcomes(own, pilot.actions)[:, 0],
            self._expected(own, pilot.actions),
        )
        if leaving is not None:
            stays = torch.from_numpy(pilot.stays)
            rewards = rewards.where(stays, torch.from_numpy(pilot.rewards)) - leaving
            reached *= stays[:, None]
        reward, moves = (least_squares(own, each, _RIDGE) for each in (rewards, reached))
        values = torch.zeros_like(reward)
        for _ in range(2 * horizon(self.gamma)):
            values = reward + self.gamma * moves @ values
        return values
