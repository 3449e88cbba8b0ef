import gpytorch
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline

import mf_scale as mf
from mf_scale.embedding import agent_sample
from mf_scale.embedding.maps.moments import means_and_spreads
from tests import oracle, samples


def reference(embedding, agents):
    """The fitted features of one population, in float64."""
    centre = embedding.fitted_.embedder.centre.numpy()
    frequencies = embedding.fitted_.embedder.frequencies.numpy()
    blocks = np.array_split(agents, 1 + len(agents) // 10**5)
    total = sum(oracle.feature_sums(block, centre, frequencies) for block in blocks)
    return total / (len(agents) * frequencies.shape[1] ** 0.5)


def gram(embedding, populations):
    means = embedding.fit_transform(populations).astype(np.float64)
    return means @ means.T


@pytest.mark.parametrize("name", ["rbf", "matern12", "matern32", "matern52"])
def test_inner_products_match_the_exact_kernel(name):
    populations, lengthscale = samples.ragged(12), np.array([0.6, 2.0])
    embedding = mf.MeanEmbedding(2**14, inner={"name": name, "lengthscale": lengthscale})
    expected = oracle.exact_inner_products(populations, name, lengthscale)
    assert_allclose(gram(embedding, populations), expected, atol=6e-3)


@pytest.mark.parametrize(
    "parts",
    [
        [(1, [0], 1)],
        [(1 / 6, [0], 2), (1 / 6, [1], 2), (2 / 3, [0, 1], 1)],
        [(1 / 9, [k], 6**0.5) for k in range(3)]
        + [(1 / 9, pair, 3**0.5) for pair in ([0, 1], [0, 2], [1, 2])]
        + [(1 / 3, [0, 1, 2], 1)],
    ],
    ids=["d=1", "d=2", "d=3"],
)
def test_multiscale_is_a_mixture_of_rbf_kernels(parts):
    """Each part is its share, the columns that it sees, and how much shorter its lengthscale is."""
    populations = samples.ragged(6, width=len(parts[-1][1]))
    expected = sum(
        share / 30 * oracle.exact_inner_products([p[:, seen] for p in populations], "rbf", 2**o / k)
        for share, seen, k in parts
        for o in -2 + (np.arange(30) + 0.5) / 10
    )
    embedding = mf.MeanEmbedding(2**15, inner={"name": "multiscale", "lengthscale": 1})
    assert_allclose(gram(embedding, populations), expected, atol=6e-3)


@pytest.mark.parametrize(
    "make",
    [
        gpytorch.kernels.RBFKernel,
        gpytorch.kernels.keops.RBFKernel,
        lambda **options: gpytorch.kernels.MaternKernel(1.5, **options),
        lambda **options: gpytorch.kernels.keops.MaternKernel(2.5, **options),
    ],
)
def test_gpytorch_kernels_with_a_lengthscale_per_column(make):
    base = make(ard_num_dims=2)
    base.lengthscale = torch.tensor([0.5, 3.0])
    kernel = gpytorch.kernels.ScaleKernel(base).double()
    kernel.outputscale = 1.7
    populations = torch.tensor(samples.gaussians(5, 10))
    pairs = kernel(populations.reshape(50, 2)).to_dense().detach().reshape(5, 10, 5, 10)
    found = gram(mf.MeanEmbedding(2**14, inner=kernel), populations.numpy())
    assert_allclose(found, pairs.mean((1, 3)), atol=1e-2)


@pytest.mark.parametrize("inner", ["auto", "rbf", "matern12"])
@pytest.mark.parametrize("origin", [0, 1e6])
def test_fused_features_are_within_1e5_of_float64(inner, origin):
    populations = [origin + agents for agents in samples.ragged(30, width=3)]
    embedding = mf.MeanEmbedding(inner=inner).fit(populations)
    expected = [reference(embedding, agents) for agents in populations]
    assert_allclose(embedding.transform(populations), expected, atol=1e-6, rtol=0)


def test_ten_million_agents_far_from_the_origin():
    agents = 1e6 + np.random.default_rng(0).standard_normal((10**7, 1))
    embedding = mf.MeanEmbedding(16).fit(agents[None])
    assert_allclose(
        embedding.transform(agents[None])[0], reference(embedding, agents), atol=1e-6, rtol=0
    )


def test_float64_is_exact():
    populations = samples.ragged(5)
    embedding = mf.MeanEmbedding(64, dtype="float64").fit(populations)
    expected = [reference(embedding, agents) for agents in populations]
    assert_allclose(embedding.transform(populations), expected, atol=1e-14, rtol=0)


@pytest.mark.parametrize("seed", range(4))
def test_order_duplicates_and_units_change_nothing(seed):
    rng = np.random.default_rng(seed)
    populations = samples.ragged(40, most=3000, width=3, seed=seed)
    for agents in populations:
        agents[:, 0] = agents[:, 0] > 0.5  # Ties, which a sort must not settle by position.
    expected = mf.MeanEmbedding(64, seed=seed).fit_transform(populations)
    for change in (
        rng.permutation,
        lambda agents: np.tile(agents, (2, 1)),
        lambda agents: agents * [1e-8, 7, 1e9] + [0, -3e4, 1e12],
    ):
        found = mf.MeanEmbedding(64, seed=seed).fit_transform([change(p) for p in populations])
        assert_allclose(found, expected, atol=2e-6)


@pytest.mark.parametrize("unit", [1e-200, 1.0, 1e200])
def test_a_weight_counts_like_repetition(unit):
    populations = samples.ragged(20)
    rng = np.random.default_rng(0)
    counts = [np.r_[2, rng.integers(4, size=len(agents) - 1)] for agents in populations]
    weighted = mf.Populations(populations, weights=[unit * count for count in counts])
    repeated = [
        agents.repeat(count, axis=0) for agents, count in zip(populations, counts, strict=True)
    ]
    assert_allclose(
        mf.MeanEmbedding().fit_transform(weighted),
        mf.MeanEmbedding().fit_transform(repeated),
        atol=1e-6,
    )


@pytest.mark.parametrize("memory", [300, 5000, "100 kB", "1MiB"])
@pytest.mark.parametrize("is_weighted", [False, True])
def test_block_size_changes_nothing(memory, is_weighted):
    populations = samples.ragged(25, most=200)
    weights = [1 + agents[:, 0] ** 2 for agents in populations] if is_weighted else None
    populations = mf.Populations(populations, weights=weights)
    embedding = mf.MeanEmbedding(8).fit(populations)
    expected = embedding.transform(populations)
    assert_allclose(embedding.set_params(memory=memory).transform(populations), expected, atol=1e-6)


def test_thread_count_changes_no_bit(set_threads):
    populations = samples.ragged(7, most=50_000)
    results = []
    for threads in (1, 2, 5):
        set_threads(threads)
        results.append(mf.MeanEmbedding(32).fit_transform(populations))
    assert_array_equal(results[0], results[1])
    assert_array_equal(results[0], results[2])


def test_every_container_gives_the_same_features(tmp_path):
    dense = np.round(4 * samples.gaussians(6, 9))
    np.save(tmp_path / "states.npy", dense)
    embedding = mf.MeanEmbedding(16).fit(dense)
    expected = embedding.transform(dense)
    for given in (
        list(dense),
        dense.tolist(),
        np.asfortranarray(dense),
        dense[:, ::-1],
        dense.astype(np.int8),
        dense.astype(np.float16),
        dense.astype(">f4"),
        np.load(tmp_path / "states.npy", mmap_mode="r"),
        mf.Populations(dense.reshape(-1, 2), np.arange(7) * 9),
    ):
        found = embedding.transform(given)
        assert type(found) is np.ndarray
        assert_allclose(found, expected, atol=1e-6)
    tensor = torch.tensor(dense, requires_grad=True)
    for given in (tensor, tensor.bfloat16(), tensor.long(), list(tensor)):
        found = mf.MeanEmbedding(16).fit_transform(given)
        assert_allclose(found.detach(), expected, atol=1e-6)


def test_scales_resist_outliers_flags_and_constants():
    rng = np.random.default_rng(0)
    shape = (50, 400)
    outliers = np.where(rng.random(shape) < 0.005, 1e9, rng.normal(size=shape))
    columns = [rng.normal(size=shape), outliers, rng.random(shape) < 0.01, np.full(shape, 7.0)]
    lengthscales = np.array(mf.MeanEmbedding().fit(np.stack(columns, 2)).inner_["lengthscale"])
    assert_allclose(lengthscales / lengthscales[0], [1, 1, 0.5, 7], rtol=0.06)


def test_noise_statistics_match_the_scatter_of_repeated_samples():
    states = np.random.default_rng(0).normal(size=(2000, 25, 2))
    vectors = mf.embed(
        mf.Transitions(states, [0] * 2000, [0] * 2000, states), features=16, device="cpu"
    )._summaries
    factor, scatter = vectors.noise.factor, vectors.embeddings[:2000, 0].T.cov()
    assert_allclose(factor.T @ factor, scatter, atol=0.1 * scatter.max())
    assert_allclose(vectors.noise.moments, means_and_spreads(vectors.moments).var(0), rtol=0.2)


def test_moments_are_those_of_the_squashed_columns():
    populations = samples.ragged(40, most=3000)  # They take several blocks of this budget.
    data = mf.Transitions(populations, [0] * 40, [0] * 40, populations)
    vectors = mf.embed(data, features=2, memory="1MB")._summaries
    centre, scales = vectors.moment_map.centre.numpy(), vectors.moment_map.scales.numpy()
    squashed = [oracle.squash((agents - centre) / scales) for agents in populations]
    expected = [np.r_[u.mean(axis=0), np.sqrt(u.var(axis=0) + 1e-3)] for u in squashed]
    assert_allclose(means_and_spreads(vectors.moments.double().cpu()), expected * 2, atol=1e-5)


def test_in_a_pipeline():
    populations = samples.gaussians(120, 200)
    y = np.cos(2 * populations).mean(axis=(1, 2))
    pipeline = make_pipeline(mf.MeanEmbedding(128), Ridge(1e-3)).fit(populations[:90], y[:90])
    assert pipeline.score(populations[90:], y[90:]) > 0.95


@pytest.mark.parametrize("is_weighted", [False, True])
def test_a_sample_in_runs_agrees_with_one_at_once(monkeypatch, is_weighted):
    states = np.sort(samples.gaussians(2, 150_000), axis=1)
    weights = (states[:, :, 0] - states[:, 40_000:40_001, 0]).clip(0) if is_weighted else None
    data = mf.Transitions(mf.Populations(states, weights=weights), [0, 0], [0, 0], states)
    whole = agent_sample.AgentSample.draw(data._store, np.arange(2), seed=0)
    monkeypatch.setattr(agent_sample, "_NUMBERS_AT_ONCE", 1)
    in_runs = agent_sample.AgentSample.draw(data._store, np.arange(2), seed=0)
    assert_allclose(in_runs.sizes, whole.sizes)
    assert_allclose(in_runs.agents.mean(axis=1), whole.agents.mean(axis=1), atol=1e-3)
