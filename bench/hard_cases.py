"""Variations on the built-in problems that strain one thing each."""

import numpy as np
import torch

import mf_scale as mf
from mf_scale.envs.herding import COST, Herding


class Cliff(Herding):
    """A wind blows the crowd toward a cliff at mean 1, which ends the episode."""

    _nodes = 41

    def _start(self, count, rng):
        return rng.uniform((-2, 0.3), (1, 1.5), size=(count, 2))

    def _move(self, hidden, actions, shocks):
        return super()._move(hidden, actions, shocks) + np.array([0.15, 0])

    def _ends(self, hidden):
        return hidden[:, 0] > 1


class HeavyTails(Herding):
    """Agents are Cauchy, so a population has neither mean nor variance."""

    def _reward(self, hidden, actions):
        centre, scale = hidden.T
        inside = (np.arctan((1 - centre) / scale) + np.arctan((1 + centre) / scale)) / np.pi
        return inside - COST[actions]

    def _observe(self, hidden, draw):
        place = hidden[0] + hidden[1] * draw.normal() / draw.normal().abs().clamp_min(1e-9)
        return place[:, :, None]


class Subgroup(Herding):
    """Only a flagged 3% of the agents are herded and counted. The rest are noise."""

    share = 0.03

    def _observe(self, hidden, draw):
        is_member = draw.uniform() < self.share
        place = torch.where(is_member, hidden[0] + hidden[1] * draw.normal(), 1.5 * draw.normal())
        return torch.stack([place, is_member.float()], dim=2)

    def _logged_reward(self, hidden, states, actions):
        return self._reward(hidden, actions)


class Minority(Subgroup):
    share = 0.15


def with_rare_action(env, n, agents, seed):
    """Independent transitions, of which 1% take the last action."""
    data = env.sample(3 * n, agents, seed)
    is_rare = data.actions == len(env.action_names) - 1
    rows = np.sort(
        np.r_[np.flatnonzero(is_rare)[: n // 100], np.flatnonzero(~is_rare)[: n - n // 100]]
    )
    return mf.Transitions(
        data.states[rows], data.actions[rows], data.rewards[rows], data.next_states[rows]
    )
