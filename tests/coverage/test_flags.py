"""Margins, their uncertainty, and flags."""

import numpy as np
import pytest

import mf_scale as mf
from tests import alarms, samples


def populations(count, seed):
    """Only the first column matters. The second wanders, and the third is the same everywhere."""
    rng = np.random.default_rng(seed)
    centres = rng.uniform(-2, 2, (count, 1, 3)) * [1, 1, 0]
    return centres + rng.standard_normal((count, 200, 3))


@pytest.fixture(scope="module")
def model():
    states, rng = populations(500, 0), np.random.default_rng(0)
    level, actions = states[:, :, 0].mean(1), rng.choice(["down", "hold", "up"], 500)
    rewards = (
        level * (actions == "up") - level * (actions == "down") + 0.1 * rng.standard_normal(500)
    )
    return mf.MFFQI(0.5).fit(mf.Transitions(states, actions, rewards, populations(500, 1)))


def test_margins_follow_the_q_values(model, tmp_path):
    fresh = populations(60, 2)
    allowed = np.array([[1, 1, 1], [1, 0, 1], [0, 1, 0]] * 20, dtype=bool)
    model.save(tmp_path / "policy.mf")
    found = mf.load(tmp_path / "policy.mf").decide(fresh, allowed=allowed)
    ranked = np.sort(np.where(allowed, model.q_values(fresh), -np.inf))
    assert found.action.tolist() == model.predict(fresh, allowed=allowed).tolist()
    np.testing.assert_allclose(found.margin, ranked[:, 2] - ranked[:, 1], atol=1e-6)
    assert (found.uncertainty > 0).tolist() == [True, True, False] * 20


@pytest.mark.parametrize("options", [{}, {"pessimism": 0}, {"variant": "paper"}])
def test_uncertainty_is_the_gaussian_process_posterior(options, tmp_path):
    states, rng = populations(80, 0), np.random.default_rng(0)
    data = mf.Transitions(states, np.arange(80) % 2, rng.normal(size=80), states[::-1])
    outer = {"name": "rbf", "lengthscale": 0.5}
    samples.on_the_log(0.5, outer=outer, ridge=1e-3, **options).fit(data).save(
        tmp_path / "policy.mf"
    )
    model = mf.load(tmp_path / "policy.mf")
    embedder, fresh = mf.MeanEmbedding().fit(states), populations(5, 1)
    points = embedder.transform(np.concatenate([states, fresh, fresh])).astype(float)
    actions = np.r_[np.arange(80) % 2, [0] * 5, [1] * 5]
    coupling = np.where(actions[:, None] == actions, 1, 0.8)
    if "variant" in options:
        points, coupling = (np.eye(2)[actions][:, :, None] * points[:, None]).reshape(90, -1), 1
    kernel = coupling * np.exp(-np.square(points[:, None] - points).sum(2) / (2 * 0.5**2))
    posterior = kernel - kernel[:, :80] @ np.linalg.solve(
        kernel[:80, :80] + 0.08 * np.eye(80), kernel[:80]
    )
    contrast = np.eye(90)[80:85] - np.eye(90)[85:]
    expected = model.fitted_.function.amplitude * np.sqrt(
        np.diag(contrast @ posterior @ contrast.T)
    )
    np.testing.assert_allclose(model.decide(fresh).uncertainty, expected, rtol=1e-3)


def test_held_out_populations_are_rarely_flagged(model):
    assert model.decide(populations(400, 3)).flagged.mean() <= 0.05


def test_a_column_that_never_varied_is_watched():
    states = populations(60, 0) * [1, 1, 0] + [0, 0, 2020]
    model = samples.on_the_log(0.5).fit(mf.Transitions(states, [0] * 60, states[:, 0, 0], states))
    assert model.decide([states[0], states[0] + [0, 0, 1]]).flagged.tolist() == [False, True]


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x + np.array([9, 0, 0]),
        lambda x: x + np.array([0, -1e6, 0]),
        lambda x: x + np.array([0, 0, 1]),
        lambda x: x * [1, 1, 3],
        lambda x: np.dstack([x[:, :, :2], np.sign(x[:, :, 2])]),
    ],
    ids=["what matters", "an ignored column", "a steady column", "spread", "shape"],
)
def test_strange_populations_are_flagged_and_get_the_fallback(model, change):
    strange = change(populations(40, 4))
    allowed = np.array([[1, 1, 1], [1, 0, 1]] * 20)
    found = model.decide(strange, allowed=allowed, fallback="hold")
    assert found.flagged.mean() >= 0.95
    assert set(found.reason[found.flagged]) == {"the population is unlike any logged"}
    assert ((found.action == "hold") == allowed[:, 1])[found.flagged].all()


@pytest.mark.filterwarnings("ignore:The fitted dynamics misjudge")  # The next levels are uniform.
@alarms.poor_policy
def test_an_action_that_was_never_tried_there_is_flagged():
    states = populations(400, 0)
    level = states[:, :, 0].mean(1)
    actions = (level < 0) * (np.arange(400) % 2)
    data = mf.Transitions(states, actions, level + actions, populations(400, 1))
    found = mf.MFFQI(0.5).fit(data).decide(states, allowed=[[0, 1]] * 400)
    assert found.flagged[level > 1.2].all()
    assert found.flagged[level < 0].mean() < 0.05
    assert "never logged" in found.reason[level.argmax()]


FIXED = {"view": "moments", "outer": {"name": "rbf", "lengthscale": 3.0}, "ridge": 1e-3}


@pytest.mark.parametrize("watched", [[0, 1, 0], [1, -1, 0]])
def test_contradicting_a_strict_operator_is_flagged(watched, tmp_path):
    def operate(given):
        return (given.mean(1) @ watched > 0).astype(int)

    states, fresh = populations(400, 0), populations(200, 1)
    data = mf.Transitions(states, operate(states), states[:, :, 0].mean(1), states[::-1])
    blind = {"name": "rbf", "lengthscale": [1.0] + [1e6] * 5}
    mf.MFFQI(0.5, **FIXED | {"outer": blind}).fit(data).save(tmp_path / "policy.mf")
    model, as_logged = mf.load(tmp_path / "policy.mf"), np.eye(2)[operate(fresh)]
    assert model.decide(fresh, allowed=1 - as_logged).flagged.mean() > 0.8
    assert model.decide(fresh, allowed=as_logged).flagged.mean() <= 0.05


@pytest.mark.parametrize("in_context", [False, True])
def test_glitches_in_the_log_do_not_hide_a_shift(in_context):
    rng = np.random.default_rng(0)
    states, fresh, context = populations(400, 0), populations(100, 1), rng.random(400)
    (context if in_context else states[:, :, 0].T)[..., :6] = rng.uniform(50, 1000, 6)
    logged = mf.Populations(states, context=context)
    model = mf.MFFQI(0.5, **FIXED).fit(mf.Transitions(logged, [0] * 400, rng.random(400), logged))
    for shift, share in ((0, 0), (10, 1), (30, 1)):
        moved = fresh + np.array([shift * (not in_context), 0, 0])
        found = model.decide(moved, rng.random(100) + shift * in_context)
        assert found.flagged.mean() == pytest.approx(share, abs=0.05)


def test_an_unknown_fallback_is_refused(model):
    with pytest.raises(mf.InputError, match="fallback is 'wait'"):
        model.decide(populations(2, 0), fallback="wait")
