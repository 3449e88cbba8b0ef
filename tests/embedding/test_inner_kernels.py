"""The exact inner kernel and the deep-sets form, against their definitions in float64 NumPy."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import mf_scale as mf
from tests import alarms, oracle, samples

pytestmark = [alarms.few_agents, alarms.rare_actions]  # The exact kernel needs a tiny log.

LOG = samples.log(count=40, agents=6)
DATA = mf.Transitions(**LOG)
PROBES = 2 * samples.gaussians(7, 9, seed=99)  # Well outside the span of the log.
STEPS = {"gamma": 0.8, "iterations": 6, "ridge": 1e-3, "q_bounds": None, "dtype": "float64"}


def q_iteration(gram):
    """Q at the probes. gram(populations, action) is the kernel with the logged pairs."""
    logged = sum(gram(LOG["states"], a) * (LOG["actions"] == a)[:, None] for a in range(3))
    after = np.stack([gram(LOG["next_states"], a) for a in range(3)])
    coefficients = np.zeros(40)
    for _ in range(6):
        targets = LOG["rewards"] + 0.8 * (after @ coefficients).max(0)
        coefficients = np.linalg.solve(logged + 40e-3 * np.eye(40), targets)
    return np.stack([gram(PROBES, a) @ coefficients for a in range(3)], axis=1)


def pair_means(name, left, right):
    return np.array([[oracle.kernel(name, p / 0.7, q / 0.7).mean() for q in right] for p in left])


@pytest.mark.parametrize(
    ("name", "backend"), [("rbf", "torch"), ("matern12", "torch"), ("rbf", "keops")]
)
def test_the_exact_kernel_is_algorithm_1(name, backend):
    def gram(populations, action):
        own, logged = (pair_means(name, p, p).diagonal() for p in (populations, LOG["states"]))
        across = pair_means(name, populations, LOG["states"]) * (LOG["actions"] == action)
        return np.exp(-(own[:, None] + logged - 2 * across) / 2)

    kernels = {
        "inner": {"name": name, "lengthscale": 0.7},
        "outer": {"name": "rbf", "lengthscale": 1},
    }
    model = mf.MFFQI(
        variant="paper", features="exact", solver="direct", backend=backend, **kernels, **STEPS
    )
    assert_allclose(model.fit(DATA).q_values(PROBES), q_iteration(gram), atol=1e-6)


def test_the_exact_kernel_takes_weights_and_never_cuts_a_population():
    agents = samples.ragged(6, most=400)
    counts = [1 + np.arange(len(each)) % 3 for each in agents]
    repeated = [each.repeat(count, axis=0) for each, count in zip(agents, counts, strict=True)]
    inner = {"name": "matern32", "lengthscale": 0.7, "variance": 2}
    embedding = mf.MeanEmbedding("exact", inner=inner, dtype="float64")
    weighted = mf.Populations(agents, weights=counts)
    found = embedding.fit(weighted[:4]).set_params(memory="10kB").transform(weighted)
    expected = 2 * pair_means("matern32", repeated, repeated)
    assert_allclose(found @ found[:4].T, expected[:, :4], atol=1e-7)
    assert_allclose((found**2).sum(1), expected.diagonal(), atol=1e-7)


@pytest.mark.parametrize("shape", [(1025, 1), (2, 2**14 + 1)])
def test_a_large_batch_is_refused_the_exact_kernel(shape):
    with pytest.raises(mf.InputError, match="at most 2,048 populations and 65,536 agents"):
        mf.MFFQI(features="exact").fit(mf.Transitions(**samples.log(*shape)))


def test_a_huge_query_is_refused_the_exact_kernel():
    with pytest.raises(mf.InputError, match="at most 65,536; give a sample"):
        mf.MeanEmbedding("exact").fit(PROBES).transform(np.zeros((1, 2**16 + 1, 2)))


@alarms.no_signal
@pytest.mark.parametrize("solver", ["direct", "cg", "nystrom"])
def test_the_deep_sets_form_is_linear_in_two_levels_of_gated_features(solver):
    model = mf.MFFQI(variant="deep_sets", features=32, rank=5, solver=solver, tol=1e-7, **STEPS)
    model.fit(DATA)
    function = model.fitted_.function.to(torch.device("cpu"))
    inner, projection = function.feature_map, function.spec.view
    fixed = inner.mixing.flatten(0, 1).numpy() @ projection.basis[:10, :5].numpy()

    def gated(x, gates):
        return x[..., :, None] * (x @ gates.numpy() > 0)[..., None, :]

    def features(populations, action):
        states = (populations - inner.centre.numpy()) / model.settings_["inner"]["lengthscale"]
        x = np.concatenate([np.broadcast_to(np.eye(3)[action], (*states.shape[:2], 3)), states], 2)
        q = gated(x, inner.gates).mean(1).reshape(len(x), -1) @ fixed
        q /= model.settings_["outer"]["lengthscale"]
        return gated(q, projection.gates).reshape(len(x), -1) / 5**0.5

    logged = sum(features(LOG["states"], a) * (LOG["actions"] == a)[:, None] for a in range(3))
    expected = q_iteration(lambda populations, a: features(populations, a) @ logged.T)
    assert_allclose(model.q_values(PROBES), expected, atol=1e-5)


def test_gated_features_approach_the_arc_cosine_kernel():
    agents = samples.gaussians(5, 1)
    embedding = mf.MeanEmbedding(2048, inner={"name": "relu", "lengthscale": 1}).fit(agents)
    x = np.c_[np.ones(5), agents[:, 0] - embedding.fitted_.embedder.centre.numpy()]
    lengths = np.linalg.norm(x, axis=1)
    angles = np.arccos((x @ x.T / np.outer(lengths, lengths)).clip(-1, 1))
    found = embedding.transform(agents)
    errors = found @ found.T - x @ x.T * (np.pi - angles) / (2 * np.pi)
    assert np.abs(errors / np.outer(lengths, lengths)).max() < 0.05


FORMS = [{"features": "exact"}, {"variant": "deep_sets", "features": 64}, {"inner": "relu"}]


@alarms.no_signal
@alarms.unsteady_refits
@alarms.short_log
@pytest.mark.parametrize("options", FORMS, ids=str)
def test_they_tune_save_repeat_and_are_judged_like_any_model(options, tmp_path):
    hours = {
        key: mf.Populations(LOG[key], context=np.arange(40) % 3) for key in LOG if "states" in key
    }
    data, probes = mf.Transitions(**LOG | hours), mf.Populations(PROBES, context=np.ones(7))
    model = samples.on_the_log(0.5, q_bounds=(-9, 9), **options).fit(data)
    model.save(tmp_path / "policy.mf")
    loaded, q = mf.load(tmp_path / "policy.mf"), model.q_values(probes)
    assert_array_equal(loaded.q_values(probes), q)
    assert_array_equal(loaded.decide(probes).action, q.argmax(1))
    reordered = mf.Populations(PROBES[:, ::-1], context=np.ones(7))
    assert_allclose(model.q_values(reordered), q, atol=1e-5)
    embedding = {name: loaded.settings_[name] for name in ("features", "inner")}
    batch = mf.embed(data, **embedding, out=tmp_path / "batch.mf", checkpoint=tmp_path / "work")
    assert_allclose(mf.MFFQI(**loaded.settings_).fit(batch).q_values(probes), q, atol=1e-3)
    found = mf.evaluate(loaded, data)
    assert LOG["rewards"].min() < found.value / 2 < 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"features": "exact", "inner": "multiscale"}, "no formula"),
        ({"variant": "deep_sets", "features": "exact"}, "no formula"),
        ({"variant": "deep_sets", "inner": "rbf"}, "leave inner out"),
        ({"variant": "deep_sets", "outer": "rbf"}, "leave outer and view"),
        ({"variant": "deep_sets", "pessimism": 1}, "no pessimism"),
        ({"variant": "deep_sets", "features": 2}, "at least one for each action"),
        ({"inner": "relu", "features": 2**14}, "cannot have 16,384 features"),
    ],
)
def test_options_that_do_not_go_together(options, message):
    with pytest.raises(mf.InputError, match=message):
        mf.MFFQI(**options).fit(DATA)


def test_the_deep_sets_form_needs_a_gated_batch():
    with pytest.raises(mf.InputError, match="inner differs"):
        mf.MFFQI(variant="deep_sets").fit(mf.embed(DATA, features=8))


@alarms.no_signal
@pytest.mark.parametrize("solver", ["direct", "cg", "nystrom"])
@pytest.mark.parametrize("options", [FORMS[1], {"variant": "paper", "features": 64}], ids=str)
def test_a_loaded_model_rounds_exactly_as_the_fitted_one(options, solver, tmp_path):
    """BLAS rounds by the layout of its operands, and a solver's differs from a file's."""
    for seed in range(3):
        data = mf.Transitions(**LOG | {"states": samples.nudged(LOG["states"], seed)})
        model = samples.on_the_log(0.5, solver=solver, ridge=1e-3, iterations=2, **options).fit(
            data
        )
        model.save(tmp_path / "policy.mf")
        assert_array_equal(mf.load(tmp_path / "policy.mf").q_values(PROBES), model.q_values(PROBES))
