"""`KernelRidge` over several ranks, and from a checkpoint."""

import signal

import numpy as np
import pytest
from numpy.testing import assert_allclose

import mf_scale as mf
from mf_scale.estimators import kernel_ridge
from mf_scale.ridge.solvers.cg import ConjugateGradients
from tests.parallel.ranks import run

X, WEIGHTS = np.random.default_rng(0).normal(size=(200, 2)), 1 + np.arange(200) % 3
Y = np.sin(2 * X) + np.random.default_rng(1).normal(0, 0.1, X.shape)
SOLVERS = [{"solver": "direct"}, {"solver": "cg"}, {"centers": 40}]


def fit(options, x=X, **how):
    model = mf.KernelRidge(device="cpu", **options).fit(x, Y, WEIGHTS, **how)
    return model.predict(X[:9] / 2, return_std=True), model.summary()


def fit_with_every_solver():
    return [fit(options, distributed=True) for options in SOLVERS]


def test_ranks_give_the_answer_of_one_process():
    for options, *outcomes in zip(SOLVERS, *run(2, fit_with_every_solver), strict=True):
        for values, summary in outcomes:
            assert summary["job"]["ranks"] == 2
            assert_allclose(values, fit(options)[0], atol=1e-5)


def test_a_stopped_solve_resumes(tmp_path, monkeypatch):
    solve = ConjugateGradients.solve

    def interrupting(self, targets, slack=0.0):
        if slack == pytest.approx(1e-3):
            signal.raise_signal(signal.SIGINT)
        return solve(self, targets, slack)

    with monkeypatch.context() as patch:
        patch.setattr(ConjugateGradients, "solve", interrupting)
        with pytest.raises(KeyboardInterrupt):
            fit(SOLVERS[1], checkpoint=tmp_path)
    expected, _ = fit(SOLVERS[1])
    monkeypatch.setattr(kernel_ridge, "tune_rows", pytest.fail)
    values, summary = fit(SOLVERS[1], checkpoint=tmp_path)
    assert summary["job"]["resumed_at_step"] == 3
    assert_allclose(values, expected, atol=1e-5)
    with pytest.raises(mf.InputError, match="differs in the data's rows"):
        fit(SOLVERS[1], X + 1, checkpoint=tmp_path)
