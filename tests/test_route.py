"""Which route a fit takes, and why."""

import json

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import mf_scale as mf
from bench.control import CartPole
from mf_scale.config import Config
from mf_scale.data.targets import Targets
from mf_scale.dynamics.view.check import Verdict
from mf_scale.embedding.embedded import unpack
from mf_scale.fqi.problem import Problem
from mf_scale.parallel.job import Job
from mf_scale.ridge.footprint import Size
from mf_scale.route import choose_route
from tests.dynamics.test_backup import at, crowds

ROWS, PROBES = 300, at(-1, -0.3, 0.3, 1)
ONLY_FOR_THE_LOG = {
    "variant='paper'": {"variant": "paper", "ridge": 1e-3},
    "variant='deep_sets'": {"variant": "deep_sets", "ridge": 0.1, "rank": 3},
    "view='moments'": {"view": "moments"},
    "outer='linear'": {"outer": "linear"},
    "rank=None": {"rank": None},
    "an outer lengthscale for each direction": {
        "rank": 2,
        "outer": {"name": "rbf", "lengthscale": [0.5, 1]},
    },
    "an initial_q for each row": {"initial_q": np.zeros((ROWS, 2))},
}

ALL, NO_MOMENTS = "moments denoised focused raw", "denoised focused raw"
# Options and a log's shape; then the pass, the backup that is tried, and the log's views and solver.
ROUTES = [
    ({}, {}, ("whole", "dynamics", ALL, "direct")),
    ({}, {"rows": 5000}, ("whole", "dynamics", ALL, "nystrom")),
    ({}, {"rows": 9000}, ("sampled", "dynamics", ALL, "nystrom")),
    ({}, {"columns": 500, "actions": 200}, ("whole", "dynamics", ALL, "direct")),
    ({}, {"columns": 600}, ("whole", "log", ALL, "direct")),
    ({}, {"actions": 1}, ("whole", "log", ALL, "direct")),
    ({}, {"ending": 0.6}, ("whole", "log", ALL, "direct")),
    ({}, {"reward": 1}, ("whole", "log", ALL, "direct")),
    ({}, {"reward": 1, "ending": 0.1}, ("whole", "dynamics", ALL, "direct")),
    ({}, {"reward": 1, "ending": 0.1, "agents": 1}, ("whole", "log", ALL, "direct")),
    ({"gamma": 0}, {}, ("whole", "log", ALL, "direct")),
    ({"horizon": 5}, {}, ("whole", "dynamics", ALL, "direct")),
    ({"backup": "log"}, {"rows": 9000}, ("sampled", "log", ALL, "nystrom")),
    ({"backend": "torch"}, {}, ("whole", "dynamics", ALL, "cg")),
    ({"centers": 64}, {}, ("whole", "dynamics", ALL, "nystrom")),
    ({"inner": "multiscale", "outer": "matern32"}, {}, ("whole", "dynamics", ALL, "direct")),
    ({"inner": "rbf"}, {}, ("whole", "dynamics", NO_MOMENTS, "direct")),
    ({"rank": 3}, {}, ("whole", "dynamics", "raw", "direct")),
    ({"rank": None}, {"rows": 9000}, ("whole", "log", "raw", "nystrom")),
    ({"view": "pruned"}, {"rows": 9000}, ("sampled", "log", "denoised", "nystrom")),
    ({"features": "exact"}, {}, ("whole", "log", NO_MOMENTS, "direct")),
    ({"features": 2048}, {}, ("whole", "log", ALL, "direct")),
    ({"variant": "paper"}, {"rows": 9000}, ("whole", "log", "raw", "nystrom")),
]
OWN_DEFAULTS = {"features": 512, "inner": "multiscale", "outer": "matern32", "pessimism": 3}
OWN_DEFAULTS |= {"tol": 0.001, "solver": "direct", "variant": "default", "outliers": "refuse"}


def shaped(rows=400, agents=2, columns=1, actions=2, ending=0, reward=None):
    states, count = np.zeros((rows, agents, columns), "f"), np.arange(rows)
    rewards = count if reward is None else np.full(rows, reward)
    return mf.Transitions(states, count % actions, rewards, states + 1, count < ending * rows)


@pytest.mark.parametrize(("options", "shape", "expected"), ROUTES, ids=str)
def test_inputs_and_their_routes(options, shape, expected):
    config = Config.parse({"gamma": 0.9, "device": "cpu"} | options)
    source, steps = unpack(shaped(**shape))
    problem = Problem.of(steps, None, config.iteration, config.budget.device)
    route = choose_route(config, source, problem.size(), Job(), problem)
    assert expected == (
        "sampled" if route.is_sampled else "whole",
        "log" if route.obstacle else "dynamics",
        " ".join(view.name for view in route.model.views),
        route.solver.method,
    )


@pytest.mark.parametrize(
    ("outer", "is_exact"), [("auto", True), ("matern32", True), ("rbf", False)]
)
def test_small_wide_sets_get_the_exact_kernel_only_by_default(outer, is_exact):
    config = Config.parse(mf.DistributionRidge(outer=outer, device="cpu").get_params())
    source, steps = unpack(shaped(rows=40, columns=20))
    targets = Targets.of(steps.reward, None, len(steps), "row")
    assert (
        choose_route(config, source, Size(len(steps)), Job(), targets).embedding.is_exact
        == is_exact
    )


@pytest.mark.parametrize("task", ["steering", "survival"])
def test_naming_the_defaults_changes_nothing(log, task):
    data = log if task == "steering" else CartPole().play_at_random(200, seed=0)
    plain, named = (mf.MFFQI(0.8, device="cpu", **each).fit(data) for each in ({}, OWN_DEFAULTS))
    assert_array_equal(named.q_values(data.states[:20]), plain.q_values(data.states[:20]))
    assert named.summary()["why"] == plain.summary()["why"]
    assert plain.summary()["why"]["pass"] == "whole, as the log is short"


@pytest.fixture(scope="module")
def log():
    return mf.Transitions(**crowds(ROWS))


def fit(log, **options):
    return mf.MFFQI(**{"gamma": 0.8, "features": 16, "device": "cpu"} | options).fit(log)


def used(model):
    assert model.summary()["model"]["backup"] == model.settings_["backup"]
    return model.settings_["backup"]


@pytest.mark.parametrize("backup", ["auto", "dynamics"])
def test_given_options_apply_to_the_fit_in_the_dynamics(log, backup):
    outer = {"name": "rbf", "lengthscale": [2.0], "variance": 1.0}
    given = {"outer": outer, "rank": 1, "ridge": 1e-5, "iterations": 7, "solver": "cg"}
    model = fit(log, backup=backup, inner="rbf", backend="torch", **given)
    assert (used(model), model.settings_["view"]) == ("dynamics", "latent")
    assert given.items() <= model.settings_.items()
    assert model.summary()["iteration"]["steps"] == 7
    assert model.summary()["engine"]["solver"] == "cg"


@pytest.mark.parametrize("backup", ["auto", "dynamics", "log"])
def test_the_settings_hold_the_backup_and_repeat_the_fit(log, backup):
    model = fit(log, backup=backup)
    assert used(model) == ("log" if backup == "log" else "dynamics")
    assert model.predict(PROBES).tolist() == [1, 1, 0, 0]
    again = fit(log, **json.loads(json.dumps(model.settings_)))
    assert_allclose(again.q_values(PROBES), model.q_values(PROBES), atol=1e-6)


@pytest.mark.parametrize("backend", ["torch", "keops"])
def test_the_logs_backup_runs_on_the_given_solver_and_backend(log, backend):
    direct = fit(log, backup="log", ridge=1e-3)
    model = fit(log, **direct.settings_ | {"solver": "cg", "backend": backend})
    engine = model.summary()["engine"]
    assert (used(model), engine["solver"], engine["backend"]) == ("log", "cg", backend)
    assert len(model.fitted_.function.points) == ROWS
    assert_allclose(model.q_values(PROBES), direct.q_values(PROBES), atol=0.01)


@pytest.mark.parametrize(("cause", "options"), ONLY_FOR_THE_LOG.items(), ids=ONLY_FOR_THE_LOG)
def test_an_option_that_only_the_log_can_honour(log, cause, options):
    with pytest.raises(mf.InputError, match=f"{cause} cannot apply.*backup='log'"):
        fit(log, backup="dynamics", **options)
    model = fit(log, iterations=2, **options)
    assert used(model) == "log"
    assert f"{cause} cannot apply" in model.summary()["why"]["backup"]


def test_dynamics_that_fail_their_check_by_far_are_used_only_if_asked_for(log, monkeypatch):
    monkeypatch.setattr(Verdict, "fault", "miss the point")
    monkeypatch.setattr(Verdict, "is_tolerable", True)
    with pytest.warns(mf.DataWarning, match="dynamics miss the point.*backup='log'"):
        assert used(fit(log)) == "dynamics"
    monkeypatch.setattr(Verdict, "is_tolerable", False)
    assert used(fit(log)) == "log"
    with pytest.warns(mf.DataWarning, match="dynamics miss the point.*backup='log'"):
        model = fit(log, backup="dynamics")
    assert used(model) == "dynamics"
    assert model.predict(PROBES).tolist() == [1, 1, 0, 0]


def test_dynamics_that_cannot_be_fitted_are_refused():
    constant = mf.Transitions(**crowds(ROWS) | {"rewards": np.ones(ROWS)})
    with pytest.raises(mf.InputError, match=r"reward is constant; use .*backup='log'"):
        fit(constant, backup="dynamics")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"backup": "model"}, "backup is 'model'; choose one of 'auto', 'dynamics', 'log'"),
        ({"backup": None}, "backup is None"),
        ({"backup": "log", "view": "latent"}, "leave view out, or use backup='dynamics'"),
    ],
)
def test_a_bad_backup_is_refused(log, options, message):
    with pytest.raises(mf.InputError, match=message):
        fit(log, **options)


@pytest.mark.parametrize("backup", ["dynamics", "log"])
def test_the_command_line_chooses_the_backup(run, backup):
    np.savez("log.npz", **crowds(ROWS))
    printed = run(f"fit log.npz --gamma 0.8 --features 16 --backup {backup} --out p.mf --json").out
    assert json.loads(printed)["model"]["backup"] == used(mf.load("p.mf")) == backup
