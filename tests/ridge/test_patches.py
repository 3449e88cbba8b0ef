"""Local fits to a regression's residuals, against dense algebra and known functions."""

from dataclasses import replace

import numpy as np
import onnxruntime
import pytest
import torch
from numpy.testing import assert_allclose

import mf_scale as mf
from mf_scale.ridge import local_metric, patches
from mf_scale.ridge.local_metric import LocalMetric
from mf_scale.ridge.pairs import Pairs
from tests.fake_gpu import FakeGpu

OPTIONS = {"kernel": {"name": "rbf", "lengthscale": 2}, "ridge": 1e-3, "centers": 20}


def ripples(count, seed, height=1.0):
    """A slope, and fine ripples along the first of three columns."""
    rng = np.random.default_rng(seed)
    x = rng.uniform(-1, 1, (count, 3))
    clean = x[:, 1] + height * np.sin(40 * x[:, 0])
    return x, clean + 0.1 * rng.normal(size=count), clean


X, Y, _ = ripples(1200, 0)
NEW, NOISY, CLEAN = ripples(1500, 1)


@pytest.fixture(scope="module")
def model():
    return mf.KernelRidge(**OPTIONS, local=True, calibrate=True).fit(X, Y)


def test_they_find_what_the_centres_miss_and_keep_honest_bars(model, tmp_path):
    mean, std = model.predict(NEW, return_std=True)
    assert (
        np.std(mean - CLEAN)
        < 0.15
        < 0.6
        < np.std(mf.KernelRidge(**OPTIONS).fit(X, Y).predict(NEW) - CLEAN)
    )
    assert 0.92 < np.mean(np.abs(mean - NOISY) < 1.96 * std) < 0.98
    model.save(tmp_path / "model.mf")
    assert_allclose(mf.load(tmp_path / "model.mf").predict(NEW, return_std=True), (mean, std))


def test_a_far_row_gets_a_sane_value_and_a_wide_bar(model):
    mean, std = model.predict([[1e6, 0, 0]], return_std=True)
    assert abs(mean) < 0.5 < std


def test_predictions_do_not_jump_between_patches(model):
    line = np.linspace([-1, -1, 1], [1, 1, -1], 20_000)
    assert np.abs(np.diff(model.predict(line))).max() < 0.01


def test_they_follow_a_stiffer_fit_if_a_flexible_one_hides_the_pattern():
    kernel = {"name": "matern32", "lengthscale": [0.1, 0.3, 0.3]}
    model = mf.KernelRidge(kernel, 1e-7, solver="nystrom", local=True).fit(X, Y)
    assert model.summary()["engine"]["centers"] < 50
    assert np.std(model.predict(NEW) - CLEAN) < 0.3  # The flexible fit errs by over 0.5.


def test_plain_noise_gets_none():
    x, y, _ = ripples(1200, 0, height=0)
    assert not mf.KernelRidge(**OPTIONS, local=True).fit(x, y).settings_["local"]


def test_a_gpu_and_a_graph_give_the_same_answers(model, tmp_path, monkeypatch):
    expected = model.predict(NEW[:9], return_std=True)
    model.export(tmp_path / "model.onnx")
    found = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"rows": NEW[:9]})
    assert_allclose(found, expected, atol=1e-5)
    model.save(tmp_path / "model.mf")
    with FakeGpu(monkeypatch):
        assert_allclose(mf.load(tmp_path / "model.mf").predict(NEW[:9], return_std=True), expected)


def small_problem():
    rng = np.random.default_rng(0)
    points, residuals = torch.tensor(rng.normal(size=(2, 60, 2)))
    return LocalMetric.first(points), points, residuals, torch.tensor(rng.uniform(0.5, 2, 60))


def left_out_by_refitting(metric, standard, residuals, weights):
    system = metric.system(metric.scaled(standard), weights).numpy()
    others = ~np.eye(len(system), dtype=bool)
    return np.array(
        [
            row[k] @ np.linalg.solve(system[k][:, k], residuals.numpy()[k])
            for row, k in zip(system, others, strict=True)
        ]
    )


def test_the_slope_is_that_of_the_left_out_errors():
    metric, points, residuals, weights = small_problem()

    def loss(shift):
        moved = replace(metric, rates=metric.rates + shift[:2], shape=metric.shape + shift[2:])
        errors = residuals.numpy() - left_out_by_refitting(moved, points, residuals, weights)
        return weights.numpy() @ np.square(errors).sum(1)

    expected = [(loss(each) - loss(-each)) / 2e-4 for each in 1e-4 * torch.eye(5).double()]
    found, slope = metric._slope(points, residuals, weights)
    assert found == pytest.approx(loss(torch.zeros(5)))
    assert_allclose(slope * found, expected, rtol=1e-3)


def test_patches_that_hold_every_row_are_one_exact_fit(monkeypatch):
    metric, points, residuals, weights = small_problem()
    monkeypatch.setattr(local_metric.LocalMetric, "trained", lambda self, *_: self)
    monkeypatch.setattr(patches, "WORTH_KEEPING", np.inf)
    fit = patches.fit_patches(Pairs.of(points), residuals, weights, torch.arange(60), 0)
    expected = left_out_by_refitting(metric, fit.patches.rows, residuals, weights)
    assert_allclose(fit.left_out.shifts, expected, atol=1e-8)
