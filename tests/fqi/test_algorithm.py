"""The whole method against the oracle, and the ridge step against other libraries."""

import gpytorch
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from sklearn.gaussian_process.kernels import RBF, DotProduct, Matern
from sklearn.kernel_ridge import KernelRidge

import mf_scale as mf
from mf_scale.backends.products import products_keops
from mf_scale.config import Config
from mf_scale.embedding.embedded import unpack
from mf_scale.fqi.problem import Problem
from mf_scale.parallel.partition import UNSHARED
from tests import alarms, oracle, samples

ENGINES = [
    {"solver": "direct"},
    {"solver": "cg", "backend": "torch"},
    {"solver": "nystrom"},  # With as many centres as rows, it is exact.
    {"solver": "cg", "backend": "keops"},
    {"solver": "nystrom", "backend": "keops"},
]
INNER = {"name": "rbf", "lengthscale": 1.5}
LOG = samples.log()


def oracle_q(inner, outer="rbf", log=LOG, **options):
    settings = {"gamma": 0.9, "lengthscale": 0.7, "ridge": 1e-4, "steps": 12} | options
    return oracle.algorithm_1(inner, log["actions"], log["rewards"], outer=outer, **settings)


def library_q(probes, outer="rbf", log=LOG, **options):
    settings = {"features": 4, "ridge": 1e-4, "iterations": 12, "tol": 1e-5} | options
    model = samples.on_the_log(
        0.9, inner=INNER, outer={"name": outer, "lengthscale": 0.7}, **settings
    )
    return model.fit(mf.Transitions(**log)).q_values(probes)


def feature_products(probes, features=4, centred=False):
    embedding = mf.MeanEmbedding(features, inner=INNER).fit(LOG["states"])
    everyone = [*LOG["states"], *LOG["next_states"], *probes]
    means = embedding.transform(everyone).astype(np.float64)
    means -= centred * means[: len(LOG["states"])].mean(axis=0)
    return means @ means.T


@alarms.few_agents
def test_the_paper_variant_approaches_the_exact_kernel(probes):
    log = samples.log(agents=20)
    everyone = [*log["states"], *log["next_states"], *probes]
    exact = oracle_q(oracle.exact_inner_products(everyone, "rbf", 1.5), log=log)

    def error(features, seed):
        found = library_q(probes, log=log, variant="paper", features=features, seed=seed)
        return np.abs(found - exact).max()

    errors = [np.mean([error(each, seed) for seed in range(3)]) for each in (16, 256, 4096)]
    assert all(np.diff(np.log(errors)) < -np.log(3))
    assert errors[-1] < 4e-3 * np.abs(exact).max()


@pytest.mark.parametrize("engine", ENGINES, ids=lambda engine: "-".join(engine.values()))
@pytest.mark.parametrize("variant", ["paper", "default"])
@pytest.mark.parametrize(("outer", "features"), [("rbf", 14), ("matern32", 4), ("linear", 2)])
def test_given_the_same_features_every_engine_is_the_oracle(
    engine, variant, outer, features, probes
):
    is_default = variant == "default"
    if engine.get("backend") == "keops":
        features = min(features, 4)  # Each further width compiles anew.
    expected = oracle_q(feature_products(probes, features, is_default), outer, default=is_default)
    found = library_q(probes, outer, variant=variant, features=features, **engine)
    assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize("unit", [1e-90, 1, 1e90])
def test_nystrom_mixes_plain_steps_from_earlier_ones(probes, unit):
    expected = oracle_q(feature_products(probes, 16, centred=True), steps=100, default=True)
    model = mf.MFFQI(0.9, **samples.FIXED, solver="nystrom", iterations=100)
    model.fit(mf.Transitions(**LOG | {"rewards": unit * LOG["rewards"]}))
    assert_allclose(model.q_values(probes) / unit, expected, atol=1e-3 * expected.std(), rtol=0)
    assert model.summary()["engine"]["kernel_products"] < 100


def test_keops_really_does_the_products(monkeypatch, probes):
    reduce, sizes = products_keops._reduce, []

    def counted(name, x, y, vectors):
        sizes.append(len(y))
        return reduce(name, x, y, vectors)

    monkeypatch.setattr(products_keops, "_reduce", counted)
    library_q(probes, solver="cg", backend="keops")
    assert sizes.count(len(LOG["rewards"])) > 24


@pytest.mark.parametrize(
    "initial_q", [3.0, np.array([0, -5, 2.0]), np.random.default_rng(0).normal(size=(90, 3))]
)
@pytest.mark.parametrize("steps", [1, 3])
def test_a_chosen_q0(probes, initial_q, steps):
    expected = oracle_q(feature_products(probes), q0=initial_q, steps=steps)
    found = library_q(probes, variant="paper", initial_q=initial_q, iterations=steps)
    assert_allclose(found, expected, atol=1e-6)


@alarms.few_agents
@pytest.mark.filterwarnings("ignore:Q ran to its bound")
def test_the_paper_truncates_from_above_only(probes):
    paper = {"variant": "paper", "iterations": 1}
    assert_allclose(library_q(probes, initial_q=1e3, **paper), LOG["rewards"].max() * 10)
    assert library_q(probes, initial_q=-1e3, **paper).max() < -500
    assert_allclose(library_q(probes, initial_q=-1e3, iterations=1), LOG["rewards"].min())


@pytest.mark.filterwarnings("ignore:Q ran to its bound")
@pytest.mark.parametrize("gamma", [0.0, 0.9, 0.99])
@pytest.mark.parametrize("engine", ENGINES[:3], ids=["direct", "cg", "nystrom"])
def test_the_stopping_rule_lands_on_the_fixed_point(data, probes, gamma, engine):
    inner = feature_products(probes, 16, centred=True)
    expected = oracle_q(inner, gamma=gamma, steps=2000, default=True)
    model = mf.MFFQI(gamma, **samples.FIXED, **engine).fit(data)
    assert_allclose(model.q_values(probes), expected, atol=1e-3 * expected.std())


@pytest.mark.parametrize("name", ["herding", "epidemic"])
@pytest.mark.parametrize("engine", [{}, {"centers": 100}], ids=["direct", "nystrom"])
def test_acceleration_keeps_the_fixed_point_of_plain_steps(name, engine):
    data = mf.envs.make(name).sample(300, 200)
    quick = mf.MFFQI(0.99, **engine).fit(data)
    plain = mf.MFFQI(**quick.settings_ | {"iterations": 1500}).fit(data).q_values(data.states)
    assert_allclose(quick.q_values(data.states), plain, atol=1e-3 * plain.std(), rtol=0)
    assert quick.summary()["iteration"]["steps"] < 60


@pytest.mark.parametrize("engine", ENGINES, ids=lambda engine: "-".join(engine.values()))
@pytest.mark.parametrize(
    ("name", "theirs"),
    [
        ("rbf", RBF(0.7)),
        ("matern12", Matern(0.7, nu=0.5)),
        ("matern32", Matern(0.7, nu=1.5)),
        ("matern52", Matern(0.7, nu=2.5)),
        ("linear", DotProduct(0) * 0.7**-2),
    ],
)
def test_the_ridge_step_matches_scikit_learn(engine, name, theirs, probes):
    states, y = LOG["states"], LOG["rewards"]
    embedding = mf.MeanEmbedding(4).fit(states)
    x, queries = (embedding.transform(given).astype(np.float64) for given in (states, probes))
    expected = (
        KernelRidge(alpha=90 * 1e-3, kernel="precomputed")
        .fit(theirs(x), y)
        .predict(theirs(queries, x))
    )
    outer = {"name": name, "lengthscale": 0.7}
    model = mf.DistributionRidge(variant="paper", features=4, outer=outer, ridge=1e-3, **engine)
    assert_allclose(model.fit(states, y).predict(probes), expected, atol=1e-5)


class ExactProcess(gpytorch.models.ExactGP):
    def __init__(self, x, y, kernel, noise):
        super().__init__(x, y, gpytorch.likelihoods.GaussianLikelihood().double())
        self.kernel, self.level, self.likelihood.noise = kernel, y.mean(), noise

    def forward(self, x):
        return gpytorch.distributions.MultivariateNormal(self.level.expand(len(x)), self.kernel(x))


@pytest.mark.parametrize("engine", ENGINES, ids=lambda engine: "-".join(engine.values()))
def test_the_ridge_step_matches_gpytorch(engine, probes):
    kernel = gpytorch.kernels.ScaleKernel(
        gpytorch.kernels.MaternKernel(2.5, ard_num_dims=4)
    ).double()
    kernel.base_kernel.lengthscale, kernel.outputscale = torch.tensor([0.3, 1, 2, 0.5]), 2.5
    states, y, probes = (torch.tensor(array) for array in (LOG["states"], LOG["rewards"], probes))
    embedding = mf.MeanEmbedding(4).fit(states)
    process = ExactProcess(embedding.transform(states).double(), y, kernel, 90 * 1e-3).eval()
    expected = process(embedding.transform(probes).double()).mean.detach()
    model = mf.DistributionRidge(features=4, outer=kernel, ridge=1e-3, **engine).fit(states, y)
    torch.testing.assert_close(model.predict(probes), expected, atol=1e-5, rtol=0)


def test_a_gpytorch_linear_kernel(probes):
    kernel = gpytorch.kernels.LinearKernel()
    kernel.variance = 0.7**-2
    model = mf.MFFQI(
        0.9, variant="paper", features=4, inner=INNER, outer=kernel, ridge=1e-4, iterations=12
    )
    found = model.fit(mf.Transitions(**LOG)).q_values(probes)
    assert_allclose(found, oracle_q(feature_products(probes), "linear"), atol=1e-5)


def test_a_sample_of_a_problem_keeps_each_rows_mask_and_ending():
    rng, rows = np.random.default_rng(0), np.arange(89, 0, -3)
    allowed, ends = np.eye(3)[rng.integers(3, size=90)] == 0, rng.random(90) < 0.3
    after = mf.Populations(LOG["next_states"], allowed=allowed)
    source, steps = unpack(mf.Transitions(**LOG | {"next_states": after}, terminals=ends))
    config, q = Config.parse({"gamma": 0.9, "device": "cpu"}), rng.normal(size=(90, 3))
    problem = Problem.of(steps, source.allowed, config.iteration, config.budget.device)
    expected = LOG["rewards"] + 0.9 * ~ends * np.where(allowed, q, -np.inf).max(1)
    found = problem.take(rows).bellman(UNSHARED).targets(torch.tensor(q[rows]))
    assert_allclose(found, expected[rows])
