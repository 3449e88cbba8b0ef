"""The lean toward a deliberate operator, in a fit on the logged transitions."""

import numpy as np
import onnxruntime
import pytest
from numpy.testing import assert_allclose

import mf_scale as mf
from tests import samples


def fit(chance_of_one, gain, rows=600, **options):
    """Action 1 gains `gain`, in a noise of 1. Nothing carries over to the next step."""
    rng = np.random.default_rng(0)
    means = rng.uniform(-1, 1, rows)
    actions = (rng.random(rows) < chance_of_one(means)).astype(int)
    rewards = means + gain * actions + rng.normal(size=rows)
    data = mf.Transitions(at(means), actions, rewards, at(rng.permutation(means)))
    return samples.on_the_log(0.1, features=16, view="moments", **options).fit(data)


def at(means):
    return np.asarray(means)[:, None, None] + np.linspace(-0.5, 0.5, 30)[:, None]


def by_sign(means):
    return np.where(means > 0, 0.9, 0.1)


PROBES = at([-0.8, -0.5, 0.5, 0.8])


def test_an_operator_is_left_only_as_far_as_the_evidence_carries():
    assert fit(by_sign, 0.3).predict(PROBES).tolist() == [0, 0, 1, 1]
    assert fit(by_sign, 2.0).predict(PROBES).tolist() == [1, 1, 1, 1]
    assert fit(by_sign, 0.3, rows=12_000).predict(PROBES).tolist() == [1, 1, 1, 1]


@pytest.mark.parametrize("chance", [0.1, 0.5])
def test_an_operator_who_ignores_the_population_gets_no_credit(chance):
    model = fit(lambda _: chance, 0.6)
    assert model.fitted_.function.pessimism.habit is None
    assert model.predict(PROBES).tolist() == [1, 1, 1, 1]


def test_the_lean_is_saved_and_exported(tmp_path):
    model = fit(by_sign, 0.3)
    model.save(tmp_path / "policy.mf")
    mf.load(tmp_path / "policy.mf").export(tmp_path / "policy.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    found = [session.run(None, {"agents": each.astype("f")})[0] for each in PROBES]
    assert_allclose(found, model.q_values(PROBES), atol=1e-4)
