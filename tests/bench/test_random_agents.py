"""The random per-agent problems' optimum and logs, against answers found in other ways."""

import numpy as np
import pytest
from scipy.optimize import linprog

from bench import cache
from bench.per_agent import Independent
from bench.random_agents import Problem


@pytest.fixture(autouse=True)
def _empty_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "FOLDER", tmp_path)


def test_a_scarce_optimum_is_that_of_a_linear_program_and_trees_come_near_it():
    traits = {"costs": (0.0, 1.0, 2.0), "budget": 0.05, "noise": 0.1, "steps": 100, "agents": 500}
    problem = Problem(34, coupling="none", gamma=0.0, roles=("trait",), irrelevant=1, **traits)
    effects, gaps = problem.world.effects.numpy(), []
    for shares in problem.world.starts.numpy()[:, :, None]:
        gains, costs = shares * effects, shares * traits["costs"]
        one_each = np.eye(len(shares)).repeat(3, axis=1)
        best = linprog(-gains.ravel(), costs.reshape(1, -1), 0.05, one_each, np.ones(len(shares)))
        gaps.append(-best.fun - gains.sum(0) @ problem.world.even.numpy())
    assert problem.truth.best - problem.truth.at_random == pytest.approx(np.mean(gaps), rel=0.005)
    trees = Independent(problem.log(), **problem.options, iterations=1, every=1)
    assert -0.005 < problem.loss(trees) < 0.2


def test_a_long_log_earns_the_value_of_its_operator_within_the_budget():
    problem = Problem(28, noise=0.2, steps=12_000, agents=100, length=8)
    log, truth = problem.log(), problem.truth
    returns = log.rewards.reshape(-1, 8, 100).mean(2) @ problem.traits.gamma ** np.arange(8)
    error = returns.std() / len(returns) ** 0.5
    assert returns.mean() / (1 - 0.5**8) == pytest.approx(truth.operator, abs=3 * error)
    assert 3 * error < truth.best - truth.operator
    assert 0 < log.actions.mean() < problem.traits.budget
