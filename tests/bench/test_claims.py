"""The studies of the paper's claims: their arithmetic, and that they run."""

import math
import sys
from itertools import count, product
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from matplotlib.layout_engine import ConstrainedLayoutEngine
from scipy.stats import linregress

import mf_scale as mf
from bench.claims import __main__ as command
from bench.claims import (
    embedding,
    estimates,
    features,
    iterations,
    networks,
    phase,
    records,
    scoring,
)
from bench.claims.networks import Concatenated, DeepSets
from bench.claims.populations import sampled, whole


@pytest.fixture(scope="module")
def env():
    return mf.envs.make("herding")


class Waiting:
    def predict(self, populations):
        return np.zeros(len(populations), dtype=int)


def test_the_error_of_a_mean():
    # The deviation is sqrt(7), over sqrt(3) seeds.
    assert estimates.mean_and_error(pd.Series([1, 2, 6])) == "3.000 ± 1.528"


def test_slopes_recover_each_seed_s_power_law():
    cells = [(10, 4), (10, 50), (300, 4), (900, 50)]
    rows = pd.DataFrame(
        {"seed": seed, "n": n, "agents": agents, "error": 7 * n ** (-seed / 4) * agents**0.3}
        for seed, (n, agents) in product((1, 2), cells)
    )
    fitted = estimates.slopes(rows, "error", "n", "agents")
    np.testing.assert_allclose(fitted, [[-0.25, 0.3], [-0.5, 0.3]])
    assert estimates.slopes(rows[rows.n == 10], "error", "n", "agents").isna().all(axis=None)


def test_the_slope_of_a_decay_is_scipy_s():
    rows = pd.DataFrame({"seed": 1, "steps": [1, 2, 5, 9], "error": [3, 2.9, 1.1, 0.8]})
    fitted = estimates.slopes(rows, "error", "steps", log_causes=False)
    assert fitted.steps[1] == pytest.approx(linregress(rows.steps, np.log(rows.error)).slope)


def test_the_paper_s_formulas():
    assert embedding.bound(200, confidence=1 - math.exp(-8)) == pytest.approx(0.3)  # e = 4.
    assert iterations.iteration_term(0.5, steps=3, largest_reward=2) == pytest.approx(2)
    # 256^(3/8) is 8.
    assert phase.scheduled_ridge(8, 257) == pytest.approx(1 / 4)
    assert phase.scheduled_ridge(9, 256) == pytest.approx(math.log(9) ** 0.25 / 4)


def test_actions_take_turns():
    assert phase.in_turns(np.array([1, 1, 1, 0, 2, 0])).tolist() == [0, 3, 4, 1, 5, 2]


def test_whole_gaussians_have_the_known_inner_products(env):
    hidden, lengthscale = np.array([[-1.0, 0.4], [0.5, 1.2]]), 0.8
    means, spreads = hidden.T
    variance = lengthscale**2 + spreads[:, None] ** 2 + spreads**2
    known = lengthscale / variance**0.5 * np.exp(-((means[:, None] - means) ** 2) / (2 * variance))
    found = features.exact_products(whole(env)(hidden), [lengthscale])
    np.testing.assert_allclose(found, known, atol=1e-4)  # A sample of this size misses by 1e-2.


def test_whole_populations_have_independent_columns():
    (agents,) = whole(mf.envs.make("polarisation"))(np.array([[0.6, 0.8]]))
    np.testing.assert_allclose(np.cov(agents.T), np.eye(2), atol=0.01)


def test_thinned_runs_give_the_simulator_s_regret(env):
    found = scoring.regret(env, Waiting(), sampled(env, 1, 0), 2**14, seed=0)
    assert found == pytest.approx(env.regret(0), rel=0.05)


def test_the_policy_gap_is_that_of_plain_returns(env):
    rng = np.random.default_rng(0)
    hidden, actions = env._start(2**14, rng), rng.integers(4, size=2**14)
    gaps = env.optimal_q(hidden)[np.arange(len(hidden)), actions]
    for step in range(60):
        gaps -= env.gamma**step * env._reward(hidden, actions)
        hidden, actions = env._advance(hidden, actions, rng), np.zeros_like(actions)
    assert scoring.policy_gap(env, Waiting(), 2048, seed=0) == pytest.approx(gaps.mean(), rel=0.06)


@pytest.mark.parametrize("network", [Concatenated, DeepSets])
def test_the_networks_learn_to_pay_now_for_later(network, monkeypatch):
    ticks = count()  # Each update takes one second of this clock.
    monkeypatch.setattr(networks, "time", SimpleNamespace(process_time=lambda: next(ticks)))
    # Action 1 costs 0.3. It alone lifts a low crowd, and a high one stays high and earns 1.
    rng = np.random.default_rng(0)
    is_high, actions = rng.integers(2, size=(2, 200))
    levels = np.array([is_high, is_high | actions])[:, :, None, None]
    states, next_states = levels + rng.normal(0, 0.1, (2, 200, 5, 1))
    log = mf.Transitions(states, actions, is_high - 0.3 * actions, next_states)
    chosen = network(0.9, seconds=300, sweeps=6, seed=0).fit(log).predict(states)
    assert (chosen == 1 - is_high).all()


def test_rows_outlive_a_study_that_fails(tmp_path):
    with pytest.raises(ZeroDivisionError):
        records.write(tmp_path / "rows.json", ({"value": 1 / size} for size in (1, 2, 0)))
    assert records.read(tmp_path / "rows.json").value.tolist() == [1, 0.5]


@pytest.mark.usefixtures("set_threads")  # It restores the count, which the command sets to one.
def test_the_quick_studies_run_and_redraw(tmp_path, monkeypatch):
    def run(*flags):
        monkeypatch.setattr(sys, "argv", ["bench.claims", "--out", str(tmp_path), *flags])
        command.main()

    monkeypatch.setattr(
        ConstrainedLayoutEngine, "execute", lambda *_: None
    )  # Slow, and only looks.
    with pytest.raises(SystemExit):
        run("--redraw")
    run("--quick")
    for study in command.STUDIES:
        assert "\n| --- " in (tmp_path / f"{study}.md").read_text()
        assert (tmp_path / f"{study}.png").read_bytes().startswith(b"\x89PNG")

    tables = tmp_path / "embedding.md"
    before = tables.read_text()
    tables.unlink()
    run("--redraw", "--studies", "embedding")
    assert tables.read_text() == before
