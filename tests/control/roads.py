"""Drivers choose a road. The slow one costs 1. The fast one costs its share of the traffic, plus x.

So with x uniform from 0 to 1, selfish drivers take it below 1/2, and it is best for all below 1/3.
"""

import numpy as np
import pandas as pd

import mf_scale as mf

DRIVERS = np.linspace(0.005, 0.995, 100)[None, :, None]
ROLES = {"step": "day", "agent": "car", "state": "x", "action": "road", "reward": "gain"}


def arrays(steps=120, agents=100, level=1.0, slope=3.0, seed=0):
    """The logging rule's `level` and `slope` vary this much between steps."""
    rng = np.random.default_rng(seed)
    x = rng.random((steps + 1, agents))
    logits = level * rng.normal(size=(steps, 1)) + slope * rng.normal(size=(steps, 1)) * (
        x[:-1] - 0.5
    )
    is_fast = rng.logistic(size=logits.shape) < logits
    rewards = np.where(is_fast, -is_fast.mean(1, keepdims=True) - x[:-1], -1)
    return {
        "states": x[:-1, :, None],
        "actions": np.where(is_fast, "fast", "slow"),
        "rewards": rewards + 0.02 * rng.normal(size=rewards.shape),
        "next_states": x[1:, :, None].copy(),
    }


def fit(data=None, checkpoint=None, **options):
    return mf.MeanFieldControl(0, **options).fit(
        data or mf.AgentTransitions(**arrays()), checkpoint
    )


def table(steps=120, agents=100):
    log = arrays(steps + 1, agents)
    day, car = np.indices((steps + 1, agents)).reshape(2, -1)
    cells = log["states"].ravel(), log["actions"].ravel(), log["rewards"].ravel()
    return pd.DataFrame(dict(zip(ROLES.values(), (day, car + 500, *cells), strict=True)))


def share(model):
    return model.predict_proba(DRIVERS)[0, :, 0].mean()
