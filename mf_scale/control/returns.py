"""An agent's discounted return under the logging rule, apart from what the others did to it."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from mf_scale.control.features import AgentFeatures
from mf_scale.control.model import FlowModel, horizon
from mf_scale.data.agents import AgentRows
from mf_scale.data.arrays import to_floats
from mf_scale.ridge.algebra import least_squares
from mf_scale.runtime.blocks import spans

_AT_ONCE, _STEPS_AT_ONCE, _RIDGE = 2**12, 64, 1e-4
_SLACK = (
    1.1  # Effects on nearly the same outcome, each shrunk by itself, cannot all be met exactly.
)


@dataclass(frozen=True, eq=False, kw_only=True)
class Returns:
    """Rewards are in the model's units, and values are weights on an agent's features.

    Attributes:
        joints: the embeddings of the sorted `steps`.
        pilot, own: a fair sample of the agents, and their features.
    """

    model: FlowModel
    features: AgentFeatures
    steps: np.ndarray
    joints: Tensor
    pilot: AgentRows
    own: Tensor
    gamma: float

    def values(self, leaving: float | None = None) -> Tensor:
        """A state's value to the agent itself. With a reward for `leaving`, it is over that."""
        own, pilot = self.own, self.pilot
        rewards, reached = self._expected(own, pilot.actions)
        if leaving is not None:
            stays = torch.from_numpy(pilot.stays)
            rewards = rewards.where(stays, torch.from_numpy(pilot.rewards)) - leaving
            reached *= stays[:, None]
        reward, moves = (least_squares(own, each, _RIDGE) for each in (rewards, reached))
        values = torch.zeros_like(reward)
        for _ in range(2 * horizon(self.gamma)):
            values = reward + self.gamma * moves @ values
        return values

    def worth(self, values: Tensor, of_reward: float = 1.0) -> Tensor:
        """That of each outcome. The reward takes the constant's place."""
        return pad(self.gamma * values[1:], (1, 0), value=of_reward)

    def of(self, rows: AgentRows, worth: Tensor, gone: float | None = None) -> Tensor:
        """What each row's outcomes were worth, as if the others had done as usual.

        One who left gets `gone` in place of a next state. If that is None, they are taken to stay.
        """
        parts = (self.model.at(each) @ worth for each in self.joints.split(_STEPS_AT_ONCE))
        shifts, found = torch.cat(list(parts)) - self._usual @ worth, []
        for span in spans(len(rows.steps), _AT_ONCE):
            part = AgentRows(*(each[span] for each in rows))
            own, stays = self.features(to_floats(part.states)), torch.from_numpy(part.stays)
            later = self.features(to_floats(np.nan_to_num(part.next_states)))[:, 1:] @ worth[1:]
            if not stays.all():
                expected = self._expected(own, part.actions)[1][:, 1:] @ worth[1:]
                later = later.where(stays, expected if gone is None else gone)
            returns = worth[0] * torch.from_numpy(part.rewards) + later
            if self.model.is_coupled:
                returns -= (
                    own * shifts[np.searchsorted(self.steps, part.steps), part.actions]
                ).sum(1)
            found.append(returns)
        return torch.cat(found)

    def matched(self, worths: Tensor, effects: Tensor, chances: Tensor, noise: Tensor) -> FlowModel:
        """The model, conditioned on the pilot's (k, N, A) `effects` on outcomes of those (k, D) `worths`.

        The outcomes share the change as they share the blame, by the covariance of their `noise`. It
        averages zero under the logging `chances`, so no state's value changes.
        """
        changes = effects - self.own @ (self._usual @ worths.T).permute(2, 1, 0)
        changes -= (changes * chances).sum(2, keepdim=True)
        covariance = worths @ noise @ worths.T
        covariance.diagonal()[1:].mul_(_SLACK).add_(1e-12)
        blame = torch.linalg.solve(covariance, worths @ noise)
        weights = self.model.weights.clone()
        weights[:, 0] += least_squares(self.own, changes, _RIDGE).mT.flatten(1).T @ blame
        return replace(self.model, weights=weights)

    @cached_property
    def _usual(self) -> Tensor:
        parts = [self.model.at(each).sum(0) for each in self.joints.split(_STEPS_AT_ONCE)]
        return torch.stack(parts).sum(0) / len(self.joints)

    def _expected(self, own: Tensor, actions: np.ndarray) -> tuple[Tensor, Tensor]:
        """The rewards and the next features of those who stay."""
        outcomes = torch.empty_like(own)
        for action, weights in enumerate(self._usual):
            outcomes[actions == action] = own[actions == action] @ weights
        return outcomes[:, 0], pad(outcomes[:, 1:], (1, 0), value=1.0)
