"""What an action does to the agent itself, in logs whose true effects are known."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import mf_scale as mf
from mf_scale.control import sample
from mf_scale.evaluation.agents.evaluate import log_for

unvaried = pytest.mark.filterwarnings("ignore:The logging rule (hardly varied|varied how many)")


def effects(model, states):
    return model.rank(states).sort_index()


def test_a_weak_effect_on_a_few_is_found_among_stronger_causes():
    rng = np.random.default_rng(1)
    x, treated = rng.normal(size=(12_000, 5)), rng.random(12_000) < 0.3
    truth = 0.35 * (x[:, 0] > 0.8)
    rewards = 3 * x[:, 1] + np.sin(x[:, 2]) + treated * truth + rng.normal(size=len(x))
    model = mf.MeanFieldControl(costs={True: 1}, budget=0.2)
    listed = model.fit(mf.AgentTransitions(x, treated, rewards)).rank(x)
    assert (truth[listed.index[:2400]] > 0).mean() > 0.85
    assert listed.effect.is_monotonic_decreasing
    assert (abs(listed.effect - truth[listed.index]) < 2 * listed.error).mean() > 0.85
    assert not listed.on_others.any()
    assert model.summary()["policy"]["aim"] == "each agent's own good"


def test_equal_effects_are_shrunk_to_their_average_whoever_was_treated():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(6000, 3))
    treated = rng.logistic(size=6000) < x[:, 0] - 1
    rewards = 2 * x[:, 0] + x[:, 0] ** 2 + 0.5 * treated + rng.normal(size=6000)
    found = effects(mf.MeanFieldControl().fit(mf.AgentTransitions(x, treated, rewards)), x).direct
    assert found.mean() == pytest.approx(0.5, abs=0.08)
    assert found.std() < 0.12  # Each arm's own regression would give about 0.25.


@pytest.mark.parametrize("cells", [2**26, 2**19], ids=["all rows", "thinned"])
def test_logged_chances_undo_what_only_the_operator_saw(cells, monkeypatch):
    monkeypatch.setattr(sample, "_DECISION_CELLS", cells)
    rng = np.random.default_rng(0)
    x, hidden = rng.normal(size=(10_000, 1)), rng.random(10_000) < 0.5
    chances = np.where(hidden, 0.3, 0.05)
    treated = rng.random(10_000) < chances
    rewards = 2 * hidden + treated + 0.3 * rng.normal(size=10_000)
    logged = np.where(treated, chances, 1 - chances)
    model = mf.MeanFieldControl().fit(mf.AgentTransitions(x, treated, rewards, propensities=logged))
    assert effects(model, x).direct.mean() == pytest.approx(1, abs=0.15)  # Without them it is 1.9.


@pytest.mark.filterwarnings("ignore:Barely logged")
def test_many_columns_do_not_explain_a_small_trials_random_actions():
    for seed in range(3):
        rng = np.random.default_rng(seed)
        x, treated = rng.normal(size=(200, 90)), rng.random(200) < 0.5
        log = mf.AgentTransitions(x, treated, treated * x[:, 0] + x[:, -1] + rng.normal(size=200))
        new = rng.normal(size=(1000, 90))
        chosen = mf.MeanFieldControl().fit(log).predict(new, seed=0)
        assert new[chosen, 0].sum() > 0.65 * new[:, 0].clip(min=0).sum()


def test_copies_in_a_cluster_count_once():
    rng = np.random.default_rng(0)
    columns = rng.normal(size=(600, 1)), rng.random(600) < 0.5, rng.normal(size=600)
    copies = [each.repeat(6, axis=0) for each in columns]
    logs = (
        mf.AgentTransitions(*columns),
        mf.AgentTransitions(*copies, clusters=np.arange(3600) // 6),
    )
    once, copied = (effects(mf.MeanFieldControl().fit(each), columns[0]).error for each in logs)
    assert copied.mean() == pytest.approx(once.mean(), rel=0.2)


@unvaried
def test_a_scarce_treatment_goes_to_those_who_gain_later_and_not_where_it_went():
    rng = np.random.default_rng(0)
    states = rng.normal(size=(40, 500, 3))
    treated = (states[..., 1] + rng.gumbel(size=(40, 500))).argsort(1).argsort(1) >= 480
    later = rng.normal(size=states.shape)
    later[..., 2] += treated * states[..., 0]
    rewards = states[..., 2] + 3 * rng.normal(size=(40, 1))  # Each step has its own shock.
    model = mf.MeanFieldControl(0.4, {True: 1}, total=20)
    model.fit(mf.AgentTransitions(states, treated, rewards, later))
    chosen = model.predict(states[0], seed=0)
    assert chosen.sum() <= 20
    assert states[0, chosen, 0].sum() > 0.85 * np.sort(states[0, :, 0])[-20:].sum()
    assert np.polyfit(states[0, :, 0], effects(model, states[0]).direct, 1)[0] == pytest.approx(
        0.4, abs=0.08
    )


def churn(usual):
    """Acting earns 0.1 more, and makes a fifth of those agents leave. Ten steps show no more."""
    rng = np.random.default_rng(0)
    states, later = rng.normal(size=(2, 10, 800, 1))
    acted = rng.random((10, 800)) < 0.4
    later[acted & (rng.random(acted.shape) < 0.2)] = np.nan
    rewards = usual + 0.1 * acted + 0.1 * rng.normal(size=acted.shape)
    return mf.AgentTransitions(states, acted, rewards, later)


@unvaried
@pytest.mark.parametrize(("leaving", "gone"), [("auto", 0), (3, 3), ("ignore", None)])
def test_leaving_costs_what_the_agent_would_still_have_earned(leaving, gone, recwarn):
    model = mf.MeanFieldControl(0.5, leaving=leaving).fit(churn(1))
    lost = 0 if gone is None else 0.5 * 0.2 * (1.04 - gone) / (1 - 0.5 * 0.92)
    listed = model.rank(np.linspace(-1, 1, 9)[:, None])
    assert listed.direct.mean() == pytest.approx(0.1 - lost, abs=0.03)
    assert_allclose(listed.chance, lost < 0.1, atol=0.05)
    assert any("as earning nothing" in str(each.message) for each in recwarn) == (leaving == "auto")


def test_leaving_is_never_a_gain_by_default():
    with pytest.raises(mf.InputError, match=r"count as a gain.*leaving="):
        mf.MeanFieldControl(0.5).fit(churn(-1))


def test_an_offer_that_halves_rare_churn_is_noticed():
    found = []
    for seed in range(10):
        rng = np.random.default_rng(seed)
        states, later = rng.normal(size=(2, 10, 1500, 2))
        acted = rng.random((10, 1500)) < 0.3
        later[rng.random(acted.shape) < 0.02 - 0.01 * acted] = np.nan
        log = mf.AgentTransitions(states, acted, 1 - 0.1 * acted, later)
        found.append(log_for([mf.LOGGED], log, 0.9, "keep", None, 0).leaving)
    assert found.count(0) >= 8  # The gap is about four standard errors.


def sites(baselines):
    """Thirty sites of a trial, each with its own share. No agent affects another."""
    rng = np.random.default_rng(0)
    x, shares = rng.normal(size=(30, 100, 2)), rng.uniform(0.1, 0.9, (30, 1))
    treated = rng.random((30, 100)) < shares
    rewards = baselines(rng, shares) + treated * x[..., 0] + rng.normal(size=(30, 100))
    return x, mf.AgentTransitions(x, treated, rewards)


@unvaried
def test_sites_that_differ_by_chance_show_no_effect_on_others():
    x, log = sites(lambda rng, _: 2 * rng.normal(size=(30, 1)))
    model = mf.MeanFieldControl().fit(log)
    assert not model.rank(x[0]).on_others.any()
    assert (model.predict(x, seed=0) == (x[..., 0] > 0)).mean() > 0.93


@unvaried
@pytest.mark.filterwarnings("ignore:The policy may be poor")
def test_sites_whose_rewards_follow_their_shares_are_pointed_out():
    with pytest.warns(mf.DataWarning, match="only if their shares were set at random"):
        mf.MeanFieldControl().fit(sites(lambda _, shares: 6 * shares)[1])


def test_an_operator_who_leaves_nothing_to_chance_is_pointed_out():
    x, noise = np.random.default_rng(0).normal(size=(2, 2000, 1))
    with pytest.warns(mf.DataWarning, match="hardly ever got different actions"):
        mf.MeanFieldControl().fit(mf.AgentTransitions(x, x[:, 0] > 0, noise[:, 0]))


@pytest.mark.parametrize(("nothing", "offer"), [(0, 1), ("none", "email"), ("No E-Mail", "Notice")])
def test_effects_are_against_the_action_that_is_named_as_nothing(nothing, offer):
    rng = np.random.default_rng(0)
    x, treated = rng.normal(size=(1000, 1)), rng.random(1000) < 0.8
    log = mf.AgentTransitions(x, np.where(treated, offer, nothing), 2.0 * treated)
    listed = mf.MeanFieldControl().fit(log).rank(x)
    assert (listed.action == offer).all()
    assert_allclose(listed.effect, 2, atol=0.01)
