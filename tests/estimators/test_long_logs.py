"""Logs so long that a fit embeds only a sample, and then only the features that it needs."""

import shutil

import numpy as np
import pytest
from numpy.testing import assert_allclose

import mf_scale as mf
from mf_scale.embedding import pruning
from mf_scale.embedding.maps.fourier import FourierEmbedder
from tests import alarms
from tests.parallel.ranks import run

pytestmark = alarms.poor_policy

ROWS, AGENTS = 9000, 100
SHAPES = mf.envs.make("polarisation")  # Its moments do not suffice.
PROBES = SHAPES.sample(200, AGENTS, seed=99).states
WITHOUT_DYNAMICS = {"backup": "log", "centers": 128}


def chunks(env=SHAPES):
    return mf.Transitions.from_chunks(lambda: (env.sample(ROWS // 3, AGENTS, k) for k in (1, 2, 3)))


def fit(data, checkpoint=None, **options):
    return mf.MFFQI(0.9, device="cpu", **options).fit(data, checkpoint)


def assert_same(model, other, share=2e-3):
    expected = other.q_values(PROBES)
    assert_allclose(model.q_values(PROBES), expected, atol=share * expected.std(), rtol=0)


@pytest.fixture(scope="module")
def batch():
    return mf.embed(chunks(), device="cpu")


@pytest.fixture(scope="module", params=[{}, WITHOUT_DYNAMICS], ids=["latent", "pruned"])
def whole(request, batch):
    """Some options, and their fit on the whole embeddings."""
    return request.param, fit(batch, **request.param)


@pytest.fixture
def computed(monkeypatch):
    """How many Fourier features have been computed, for each agent of the log."""
    counts, sums = [], FourierEmbedder.sums

    def counting(self, values, *others):
        counts.append(len(values) * self.features / (2 * ROWS * AGENTS))
        return sums(self, values, *others)

    monkeypatch.setattr(FourierEmbedder, "sums", counting)
    return counts


def test_the_lean_pass_gives_the_whole_embeddings_answer(whole, computed):
    options, expected = whole
    model, sampled = fit(chunks(), **options), 512 * (4096 + 328) / ROWS
    kept = model.fitted_.function.spec.view.kept
    assert len(kept) <= 128
    assert sum(computed) == pytest.approx(sampled + len(kept), abs=1)  # The 328 measure the noise.
    assert_same(model, expected)


def test_a_view_of_the_moments_needs_no_second_pass():
    model = fit(chunks(herding := mf.envs.make("herding")))
    assert list(model.summary()["seconds"]) == ["embed", "tune", "prepare", "iterate"]
    assert herding.regret(model, episodes=32, agents=AGENTS) < 0.02


def test_a_pruned_model_is_repeated_saved_and_decides_as_it_predicts(whole, batch, tmp_path):
    options, model = whole
    assert model.settings_["view"] == ("pruned" if options else "latent")
    assert_same(mf.MFFQI(**model.settings_).fit(batch), model, 1e-6)
    model.save(tmp_path / "model.mf")
    assert_same(loaded := mf.load(tmp_path / "model.mf").set_params(device="cpu"), model, 1e-9)
    gaps = np.diff(np.sort(model.q_values(PROBES)))[:, -1]
    assert_allclose(loaded.decide(PROBES).margin, gaps, atol=1e-3)


def test_a_view_that_few_features_cannot_reproduce_stays_whole(whole, batch, monkeypatch):
    options, model = whole
    monkeypatch.setattr(pruning, "_MOST_ERROR", 1e-4)
    unpruned = fit(chunks(), **options)
    assert unpruned.fitted_.function.spec.view.kept is None
    assert unpruned.summary()["why"]["features"].startswith("all")
    # Pruning moves Q by much less than a new sample of the agents would.
    errors = model.q_values(PROBES) - unpruned.q_values(PROBES)
    assert (
        errors.std()
        < 0.3 * unpruned.summary()["data"]["sampling_noise"] ** 0.5 * model.q_values(PROBES).std()
    )
    if options:  # Its settings say view="denoised", which turns pruning off.
        monkeypatch.undo()
        assert_same(mf.MFFQI(**unpruned.settings_).fit(batch), unpruned)


def test_copies_do_not_count_as_held_out_populations(batch):
    model = fit(batch[np.arange(ROWS) % 50], view="pruned", centers=64)
    assert model.settings_["view"] == "denoised"


def on_ranks(checkpoint):
    model = fit(chunks(), checkpoint)
    return model.q_values(PROBES), model.summary()["job"]["shards"]


def test_ranks_share_both_passes_and_one_process_resumes_them(batch, tmp_path):
    expected = fit(batch).q_values(PROBES)
    found = [*run(2, on_ranks, tmp_path), on_ranks(tmp_path)]
    shutil.rmtree(tmp_path / "coordinates")
    found.append(on_ranks(tmp_path))
    assert [shards["resumed"] for _, shards in found] == [0, 0, 12, 6]
    for values, _ in found:
        assert_allclose(values, expected, atol=2e-3 * expected.std(), rtol=0)


@alarms.few_agents
def test_a_checkpoint_of_whole_embeddings_spares_both_passes(tmp_path, computed):
    mf.embed(chunks(), features=64, device="cpu", checkpoint=tmp_path)
    computed.clear()
    fit(chunks(), tmp_path, features=64)
    assert not computed


def test_a_regression_on_weighted_ragged_populations_with_context():
    rng = np.random.default_rng(0)
    sizes, gaps, context = rng.integers(40, 80, ROWS), rng.random(ROWS), rng.normal(size=ROWS)
    gap, count = gaps.repeat(sizes), sizes.sum()
    values = gap * rng.choice([-1, 1], count) + (1.01 - gap**2) ** 0.5 * rng.normal(size=count)
    given = {"weights": rng.uniform(0.5, 1, count), "context": context}
    populations = mf.Populations(values[:, None], np.r_[0, sizes.cumsum()], **given)
    y = gaps**4 + 0.3 * context
    model = mf.DistributionRidge(view="pruned", centers=128, device="cpu").fit(populations, y)
    assert "project" in model.summary()["seconds"]
    assert model.score(populations, y) > 0.9


def test_a_bad_agent_outside_the_sample_is_named():
    log = SHAPES.sample(ROWS, 30)
    states = log.states.values.reshape(ROWS, 30, -1).copy()
    data = mf.Transitions(states, log.actions, log.rewards, log.next_states)
    states[8000, 7, 0] = np.nan
    with pytest.raises(mf.InputError, match="population 8000, agent 7, column 0 is NaN"):
        fit(data)
