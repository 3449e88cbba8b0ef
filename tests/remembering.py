"""Models with memory, for the tests of acting on a history."""

from copy import copy
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import pandas as pd
import torch

import mf_scale as mf
from mf_scale.dynamics.memory import Memory
from mf_scale.storage.records import stored
from tests import sample_table


def delayed(actions, runs=12, steps=31, agents=20):
    """Agents, action numbers and rewards, by run and step. A push arrives one step late."""
    rng, rows = np.random.default_rng(0), []
    centres, pushes = rng.normal(size=runs), np.zeros(runs)
    for _ in range(steps):
        chosen = rng.integers(actions, size=runs)
        crowd = centres[:, None, None] + 0.6 * rng.normal(size=(runs, agents, 2))
        rows.append((crowd, chosen, -(centres**2) + 0.05 * rng.normal(size=runs)))
        centres = 0.8 * centres + pushes + 0.2 * rng.normal(size=runs)
        pushes = np.linspace(0.6, -0.6, actions)[chosen]
    return [np.stack(each, 1) for each in zip(*rows, strict=True)]


def delayed_frame():
    """With the columns and the actions of `sample_table`."""
    agents, actions, rewards = delayed(2)
    run, t, _ = np.indices(agents.shape[:3]).reshape(3, -1)
    x, y = agents.reshape(-1, 2).T
    act = np.array(["heat", "idle"])[actions[run, t]]
    return pd.DataFrame({"run": run, "t": t, "x": x, "y": y, "act": act, "gain": rewards[run, t]})


def fit(data, gamma=0.8, **options):
    model = mf.MFFQI(gamma, features=32, device="cpu", **options).fit(data)
    assert model.fitted_.memory.filter.layout.lags >= 1
    return model


@cache
def of_arrays():
    """Two columns and three actions, as in `samples.log`."""
    agents, actions, rewards = delayed(3)
    columns = agents[:, :-1], actions[:, :-1], rewards[:, :-1], agents[:, 1:]
    return fit(mf.Transitions(*map(np.concatenate, columns), episodes=np.arange(12).repeat(30)))


@cache
def of_table(gamma=0.8, horizon=None):
    return fit(sample_table.read(delayed_frame()), gamma, horizon=horizon)


@stored()
@dataclass(frozen=True, eq=False)
class Fading:
    """A belief that depends on every earlier population, size and action."""

    pushes: torch.Tensor
    rate: float
    quota = None

    @property
    def width(self):
        return self.pushes.shape[1]

    def __call__(self, beliefs, seen, sizes, taken):
        return self.rate * beliefs + seen * (sizes / (sizes + 1))[:, None] + self.pushes[taken + 1]

    def points(self, beliefs):
        return beliefs / 2

    def bonuses(self, beliefs):
        return 0.0


def with_memory(model):
    """A copy of the model with a made-up memory, for logs that are too small to teach one."""
    policy, model = model.fitted_, copy(model)
    function, generator = policy.function, torch.Generator().manual_seed(0)
    shape = len(policy.labels) + 1, function.spec.view.width
    pushes = 0.3 * torch.randn(shape, generator=generator, dtype=torch.float64)
    uncertainty = policy.uncertainty or function.pessimism.uncertainty
    model.fitted_ = replace(
        policy, memory=Memory(Fading(pushes.to(function.points), 0.5), function, uncertainty)
    )
    return model
