"""The fused, two-level solve, against plain steps on float64 blocks of all rows."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import mf_scale as mf
from mf_scale.fqi import warm_start
from mf_scale.ridge import plan
from mf_scale.ridge.solvers import nystrom
from tests import samples
from tests.parallel.ranks import run
from tests.shards import PROBES, shorten_long_logs

OPTIONS = {"view": "moments", "outer": {"name": "matern32", "lengthscale": 2.0}, "ridge": 1e-5}
OPTIONS |= {"features": 8, "centers": 64, "device": "cpu"}


def shorten(monkeypatch):
    shorten_long_logs(monkeypatch)
    monkeypatch.setattr(plan, "_FLOAT32_FROM", 0)
    monkeypatch.setattr(nystrom, "_LEAST_SAMPLE", 1500)


def log(ends=False):
    arrays = samples.log(4000)
    if ends:
        arrays["terminals"] = arrays["next_states"].mean((1, 2)) > 0.7
        allowed = np.random.default_rng(0).random((4000, 3)) < (0.7, 1, 0.7)
        arrays["next_states"] = mf.Populations(arrays["next_states"], allowed=allowed)
    return mf.Transitions(**arrays)


def fit(data, gamma=0.9, **options):
    bounds = (0.5, 4) if data.terminals.any() else "auto"
    return mf.MFFQI(gamma, q_bounds=bounds, **OPTIONS | options).fit(data)


def assert_close(found, expected, share=2e-3):
    assert_allclose(found, expected, atol=share * expected.std(), rtol=0)


@pytest.mark.parametrize(("gamma", "ends"), [(0.9, False), (0.99, False), (0.9, True), (0, False)])
@pytest.mark.parametrize("pessimism", [0, 3])
def test_newtons_steps_leave_only_the_confirmation(monkeypatch, gamma, ends, pessimism):
    expected = fit(log(ends), gamma, pessimism=pessimism, backend="torch", tol=1e-5).q_values(
        PROBES
    )
    shorten(monkeypatch)
    model = fit(log(ends), gamma, pessimism=pessimism)
    assert model.summary()["engine"]["backend"] == "numba"
    assert model.summary()["iteration"]["steps"] <= 3
    # The penalty rests on the solver's sample.
    assert_close(model.q_values(PROBES), expected, 0.05 if pessimism else 2e-3)


@pytest.mark.parametrize("name", ["rbf", "matern32"])
@pytest.mark.parametrize(("distinct", "jitter"), [(4000, 0), (40, 1e-6), (20, 1e-4)])
def test_centres_that_nearly_repeat_do_not_magnify_float32s_rounding(
    monkeypatch, name, distinct, jitter
):
    rng = np.random.default_rng(0)
    x = rng.normal(size=distinct)[np.arange(4000) % distinct] + jitter * rng.normal(size=4000)
    actions, x = rng.integers(2, size=4000), x[:, None, None]
    after = 0.7 * x + 0.3 * (actions[:, None, None] - 0.5 + rng.normal(size=x.shape))
    data = mf.Transitions(x, actions, np.sin(2 * x.ravel()) + 0.1 * rng.normal(size=4000), after)
    options = {
        "outer": {"name": name, "lengthscale": 1},
        "ridge": 1e-6,
        "pessimism": 0,
        "centers": 200,
    }
    expected = fit(data, **options, backend="torch", tol=1e-5).q_values(x[:200])
    shorten(monkeypatch)
    model = fit(data, **options)
    assert model.summary()["engine"]["backend"] == "numba"
    assert_close(model.q_values(x[:200]), expected, 0.01)


@pytest.mark.parametrize("factor", [-1, 1e-3, 0])
def test_a_useless_jacobian_costs_only_time(monkeypatch, factor):
    shorten(monkeypatch)
    expected, linearised = fit(log()).q_values(PROBES), warm_start._Newton._linearised

    def spoiled(*given):
        jacobian, position = linearised(*given)
        return factor * jacobian, position

    monkeypatch.setattr(warm_start._Newton, "_linearised", spoiled)
    assert_close(fit(log()).q_values(PROBES), expected)


def on_ranks():
    shorten(pytest.MonkeyPatch())
    model = fit(log(ends=True))
    return model.q_values(PROBES), model.summary()["iteration"]["steps"]


def test_ranks_share_the_passes(monkeypatch):
    shorten(monkeypatch)
    expected = fit(log(ends=True)).q_values(PROBES)
    for values, steps in run(3, on_ranks):
        assert steps <= 3
        assert_close(values, expected)
