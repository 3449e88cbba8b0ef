"""`backup` chooses where Q's targets come from, and no other option does."""

import json

import numpy as np
import pytest
from numpy.testing import assert_allclose

import mf_scale as mf
from mf_scale.dynamics.check import Verdict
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

pytestmark = pytest.mark.filterwarnings("ignore::mf_scale.errors.DataWarning")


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
