"""The simulators with per-agent actions, and what is learned in them."""

import pytest
import torch

import mf_scale as mf
from mf_scale.envs.crowds import Charging


class FixedPrice(Charging):
    def _rewards(self, joint):
        return super()._rewards(torch.full_like(joint, 1 / joint[0].numel()))


def test_without_coupling_the_optimum_is_that_of_backward_induction():
    env = FixedPrice(0.6)
    joint, values, chosen = torch.ones(1, 22, 3).double(), torch.zeros(22).double(), []
    for _ in range(env.steps):
        values, best = (env._rewards(joint) + env.gamma * env._moves(joint) @ values)[0].max(1)
        chosen.insert(0, torch.eye(3).double()[best])
    assert env.optimal_value() == pytest.approx(
        float(env.returns(lambda k, _: chosen[k]).mean()), abs=1e-4
    )


@pytest.mark.parametrize("name", ["beach", "contagion"])
def test_the_policy_is_nearly_optimal(name):
    env = mf.envs.make(name, gamma=0.75, agents=300)
    model = mf.MeanFieldControl(0.75).fit(env.sample(400, 200))
    assert env.regret(model) < 0.12
    assert model.summary()["model"]["has_crowding"] == (name == "beach")
    found = mf.evaluate(model, env, episodes=6, baseline=mf.Constant(1))
    assert found.trusted
    assert found.low > 0
