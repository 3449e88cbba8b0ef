"""`MeanFieldControl`, against problems whose best rule is known."""

from dataclasses import astuple
from unittest.mock import patch

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone

import mf_scale as mf
from mf_scale.backends.sums.grams_numba import NumbaGrams
from mf_scale.control import stages, sums
from mf_scale.control.budget import Cap
from mf_scale.control.features import AgentFeatures
from mf_scale.control.sums import RewardUnits, sum_steps
from mf_scale.runtime.memory import Budget
from tests import alarms
from tests.control import roads
from tests.control.roads import DRIVERS, fit, share
from tests.fake_gpu import FakeGpu
from tests.parallel import ranks
from tests.precision import only_float64_products


@pytest.fixture(scope="module")
def model():
    return fit()


@pytest.fixture(scope="module")
def capped():
    return fit(costs={"fast": 2}, budget=0.4)


def test_it_finds_the_optimum_and_not_the_selfish_equilibrium(model):
    chances = model.predict_proba(DRIVERS)[0, :, 0]
    assert chances.mean() == pytest.approx(1 / 3, abs=0.04)
    assert chances[:20].min() > 0.9 > 0.1 > chances[45:].max()
    assert model.actions_.tolist() == ["fast", "slow"]


def test_rewards_of_whole_steps_are_enough():
    log = roads.arrays(200)
    data = mf.AgentTransitions(**log | {"rewards": log["rewards"].mean(1)})
    assert share(fit(data)) == pytest.approx(1 / 3, abs=0.06)


def test_a_budget_goes_to_those_who_gain_most(capped):
    chances = capped.predict_proba(DRIVERS)[0, :, 0]
    assert 0.199 < chances.mean() <= 0.2
    assert chances[:10].min() > 0.9 > 0.1 > chances[30:].max()


@pytest.mark.parametrize("seed", range(3))
def test_a_budget_holds_for_any_weighted_population(capped, seed):
    rng = np.random.default_rng(seed)
    values, weights = rng.normal(0.1, 3.0**-seed, (60, 1)), rng.exponential(size=60)
    chances = capped.predict_proba(mf.Populations(values, [0, 1, 20, 60], weights=weights))
    spent, totals = np.add.reduceat([weights * chances[:, 0], weights], [0, 1, 20], axis=1)
    assert (spent / totals <= 0.2 + 1e-12).all()


def test_no_draw_exceeds_the_budget(capped, run, tmp_path):
    assert ((capped.predict(DRIVERS.repeat(50, 0), seed=0) == "fast").sum(1) <= 20).all()
    weights = np.random.default_rng(0).exponential(size=(50, 100))
    drawn = capped.predict(mf.Populations(DRIVERS.repeat(50, 0), weights=weights), seed=0)
    spent = np.average(drawn.reshape(50, 100) == "fast", 1, weights)
    assert ((0.199 - weights.max(1) / weights.sum(1) < spent) & (spent <= 0.2)).all()
    capped.save("policy.mf")
    np.save("drivers.npy", DRIVERS[:, 10:30].repeat(50, 0))
    run("predict policy.mf drivers.npy --seed 0 --out drawn.npz")
    assert (np.load("drawn.npz")["actions"].reshape(50, 20) == "fast").sum(1).max() == 4


@alarms.poor_policy
def test_neither_the_scale_of_the_weights_nor_reduced_precision_matters():
    log, weights = roads.arrays(30, 50), np.random.default_rng(0).exponential(size=(30, 50))

    def chances(scale):
        states = mf.Populations(log["states"], weights=scale * weights)
        return fit(mf.AgentTransitions(**log | {"states": states})).predict_proba(states)

    with only_float64_products(), torch.autocast("cpu"):
        found = chances(np.logspace(-200, 200, 30)[:, None])
    assert_allclose(found, chances(1), atol=1e-6)


def test_a_price_responds_to_the_logits():
    cap = Cap(torch.tensor([[0.0], [1], [2]]).double(), 0.4)
    logits = torch.linspace(-2, 2, 12).double().view(1, 3, 4)
    shares = torch.full((1, 4), 0.25).double()
    assert torch.autograd.gradcheck(
        lambda x: cap.differentiably(x, shares, 50), logits.requires_grad_(), atol=1e-4
    )


def test_answers_have_the_form_of_the_question(capped):
    expected = capped.predict_proba(DRIVERS[:, [0, 0, 0, 20, 70]])[0, 2:]
    weighted = mf.Populations(DRIVERS[:, [0, 20, 70]], weights=[[3, 1, 1]])
    assert_allclose(capped.predict_proba(weighted), expected, atol=1e-4)
    assert [each.shape for each in capped.predict((DRIVERS[0], DRIVERS[0, :7]))] == [(100,), (7,)]
    drawn = capped.predict(DRIVERS.repeat(100, 0), seed=1)
    assert_array_equal(drawn, capped.predict(DRIVERS.repeat(100, 0), seed=1))
    assert_allclose((drawn == "fast").mean(0), capped.predict_proba(DRIVERS)[0, :, 0], atol=0.2)


def test_it_is_saved_and_its_settings_repeat_it(capped, tmp_path):
    capped.save(tmp_path / "policy.mf")
    loaded, expected = mf.load(tmp_path / "policy.mf"), capped.predict_proba(DRIVERS)
    assert (loaded.summary(), clone(loaded).costs) == (capped.summary(), {"fast": 2})
    assert_array_equal(loaded.predict_proba(DRIVERS), expected)
    data = mf.AgentTransitions(**roads.arrays())
    with torch.inference_mode(), torch.device("meta"):
        again = mf.MeanFieldControl(**loaded.settings_).fit(data)
    assert_allclose(again.predict_proba(DRIVERS), expected, atol=1e-6)


def test_each_steps_sums_are_those_of_a_dense_reference(model, monkeypatch):
    rng, features = np.random.default_rng(0), model.fitted_.features
    offsets = [0, 5, 40, 90]
    (before, after) = rng.random((2, 90, 1))
    (weights, rewards) = rng.random((2, 90))
    actions, after[::4] = rng.integers(2, size=90), np.nan
    data = mf.AgentTransitions(
        mf.Populations(before, offsets, weights=weights), actions, rewards, np.split(after, [5, 40])
    )
    monkeypatch.setattr(sums, "_CELLS", 14)  # Seven rows at a time.
    tiny = Budget(16 * 8 * features.width * 10 * 7, torch.device("cpu"))
    *_, found = sum_steps(data, np.array([0, 2]), features, RewardUnits(0, 1), tiny)

    own, outcomes = (
        features(torch.tensor(np.nan_to_num(each[40:]))).double().numpy()
        for each in (before, after)
    )
    outcomes[:, 0], taken = rewards[40:], np.eye(2)[actions[40:]]
    everyone, stayed = (
        each / each.sum() for each in (weights[40:], weights[40:] * (np.arange(40, 90) % 4 > 0))
    )
    assert_allclose(found.joint[-1], taken.T * everyone @ own, atol=1e-3)
    assert_allclose(
        found.outcomes[-1], np.einsum("n,na,nd,no->ado", stayed, taken, own, outcomes), atol=1e-3
    )
    assert float(found.counts[-1]) == pytest.approx(1 / np.square(stayed).sum(), rel=1e-5)


@pytest.mark.parametrize(("columns", "actions"), [(1, 2), (3, 5), (15, 3), (40, 2)])
def test_the_compiled_sums_are_torchs_at_any_width(columns, actions):
    rng = np.random.default_rng(columns)
    before, after = rng.standard_t(3, size=(2, 3, 130, columns))
    after[:, ::7], before[0, 0] = np.nan, 1e30
    taken, rewards = rng.integers(actions, size=(3, 130)), rng.normal(size=(3, 130))
    data = mf.AgentTransitions(before, taken, rewards, after)
    features = AgentFeatures.of(data.read(slice(1, 390)), 0.01, torch.ones(columns).double())
    _, agents = sums._read(data, np.arange(3), RewardUnits(0, 1), slice(0, 390))
    expected = sums._torch_grams(features, agents)
    found = NumbaGrams(*(each.numpy() for each in astuple(features)))(*agents)
    assert_allclose(found, expected, atol=2e-6 * float(expected.abs().max()))


def weights_from_a_long_log():
    """It has more steps than a fit samples. Its few distinct states make that quick."""
    log = roads.arrays(2200, 50)
    rounded = {name: (4 * log[name]).round() / 4 for name in ("states", "next_states")}
    return fit(mf.AgentTransitions(**log | rounded)).fitted_.planned.planner.model.weights.numpy()


def test_ranks_give_the_answer_of_one_process():
    assert_allclose(
        ranks.run(2, weights_from_a_long_log), [weights_from_a_long_log()] * 2, atol=1e-3
    )


def test_a_checkpoint_spares_the_finished_stages(model, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(stages, "Improvement", None)
        with pytest.raises(TypeError):
            fit(checkpoint=tmp_path)
    monkeypatch.setattr(stages, "sum_steps", None)
    assert share(fit(checkpoint=tmp_path)) == pytest.approx(share(model), abs=1e-3)
    with pytest.raises(mf.InputError, match="seed"):
        fit(checkpoint=tmp_path, seed=1)


def edits(log):
    """The log with one cell changed, in each of its arrays."""
    for name, array in log.items():
        changed = array.copy()
        place = np.unravel_index(array.size // 2 + 1, array.shape)
        changed[place] = {"fast": "slow", "slow": "fast"}.get(array[place]) or array[place] + 1
        yield log | {name: changed}


def test_a_checkpoint_notices_any_cell(tmp_path):
    def built(weights, context, later, **log):
        log["states"] = mf.Populations(log["states"], weights=weights, context=context)
        log["next_states"] = mf.Populations(log["next_states"], context=later)
        return mf.AgentTransitions(**log)

    steps = np.arange(120)
    log = roads.arrays() | {"context": steps % 2, "later": steps % 2, "episodes": steps // 7}
    log["weights"] = np.ones((120, 100))
    with patch.object(stages.ControlStages, "_embed", None):
        with pytest.raises(TypeError):
            fit(built(**log), tmp_path)
        for edited in edits(log):
            with pytest.raises(mf.InputError, match="differs in the data's"):
                fit(built(**edited), tmp_path)


def test_the_passes_over_the_agents_run_on_a_gpu(model, monkeypatch):
    with FakeGpu(monkeypatch):
        assert share(fit(device="cuda")) == pytest.approx(share(model), abs=0.01)


@alarms.poor_policy
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"slope": 0}, "but not which ones"),
        ({"agents": 30, "level": 1.5, "slope": 6}, "Too few agents"),
    ],
)
def test_a_weak_log_gets_a_warning(options, message):
    with pytest.warns(mf.DataWarning, match=message):
        fit(mf.AgentTransitions(**roads.arrays(**options)))


def test_under_a_fixed_rule_the_policy_is_selfish_and_says_so():
    with pytest.warns(mf.DataWarning, match="hardly varied.*selfish.*vary at random"):
        model = fit(mf.AgentTransitions(**roads.arrays(level=0, slope=0)))
    chances = model.predict_proba(DRIVERS)[0, :, 0]
    assert chances[:25].min() > 0.9 > 0.1 > chances[55:].max()


@alarms.poor_policy
def test_a_fixed_rule_may_react_to_the_population_by_a_threshold():
    rng, log = np.random.default_rng(0), roads.arrays()
    log["states"] = log["states"] + rng.normal(size=(120, 1, 1)) / 4
    log["actions"] = rng.random((120, 100)) < np.where(log["states"].mean(1) > 0.5, 0.8, 0.1)
    with pytest.warns(mf.DataWarning, match="hardly varied"):
        fit(mf.AgentTransitions(**log))


def test_a_stray_action_is_named_and_does_no_harm():
    log = roads.arrays()
    log["actions"][0, 0] = "wait"
    with pytest.warns(mf.DataWarning, match="Barely logged: action 'wait'"):
        model = fit(mf.AgentTransitions(**log))
    assert model.predict_proba(DRIVERS)[0, :20, 0].min() > 0.8


def test_identical_agents_get_a_mixed_rule():
    actions = roads.arrays()["actions"] == "fast"
    same, rewards = np.ones((120, 100, 1)), actions * (1 - 2 * actions.mean(1, keepdims=True))
    model = fit(mf.AgentTransitions(same, actions, rewards, same))
    assert_allclose(model.predict_proba(same[:1])[0, :, 1], 0.25, atol=0.03)


@pytest.mark.filterwarnings("ignore:The logging rule varied how many")
def test_a_large_reward_that_no_action_changes_does_no_harm():
    x = np.random.default_rng(0).normal(size=(120, 100, 2))
    actions = roads.arrays()["actions"] == "fast"
    model = fit(mf.AgentTransitions(x, actions, actions * x[:, :, 0] + 20 * x[:, :, 1], x[::-1]))
    assert (model.predict_proba(x)[:, :, 1] * x[:, :, 0]).mean() > 0.9 * x[:, :, 0].clip(0).mean()


@pytest.mark.parametrize("second", [1.0, 1.001, 1 + 1e-15])
def test_costs_that_nearly_tie_leave_no_budget_unspent(second):
    cap = Cap(torch.tensor([[0], [1], [second]], dtype=torch.float64), 0.3)
    logits = torch.zeros(1, 3, 2).double()
    shares = torch.full((1, 2), 0.5).double()
    assert 0.29 < cap.spent(cap.exactly(logits, shares, 9), shares) <= 0.3


def test_a_simulator_must_take_the_models_labels(model):
    with pytest.raises(mf.InputError, match="action_names"):
        mf.evaluate(model, mf.envs.make("beach", agents=5))


def test_leaving_by_chance_changes_nothing():
    log = roads.arrays()
    log["next_states"][:, ::5] = np.nan
    model = mf.MeanFieldControl(0.3).fit(mf.AgentTransitions(**log))
    assert share(model) == pytest.approx(1 / 3, abs=0.04)
    assert model.summary()["policy"]["leaving"] == "not counted"


def test_the_list_tells_a_drivers_own_effect_from_that_on_the_others(model):
    listed = model.rank(DRIVERS).sort_index()
    # Half of the logged drivers take the fast road, and one more slows each of those down.
    sign = {"fast": 1, "slow": -1}[listed.action[0]]
    assert_allclose(sign * listed.direct, 0.5 - DRIVERS[0, :, 0], atol=0.03)
    assert_allclose(sign * listed.on_others, -0.5, atol=0.08)
    assert_allclose(listed.effect, listed.direct + listed.on_others)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"budget": 0.2}, "costs and budget together"),
        ({"costs": {"Fast": 1}, "budget": 0.2}, "costs names 'Fast'"),
        ({"costs": {"fast": 2, "slow": 1}, "budget": 0.2}, "cheapest action costs 1"),
        ({"costs": {"fast": np.nan}, "budget": 0.2}, "finite numbers"),
        ({"memory": "1MiB"}, "raise memory="),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(mf.InputError, match=message):
        fit(**options)


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("actions", lambda x: x[:, 0], "one entry for each agent"),
        ("actions", lambda x: np.arange(x.size).reshape(x.shape), "over 16 distinct"),
        ("actions", lambda x: x == "", "at least two actions"),
        ("rewards", lambda x: x.T, "one entry for each agent"),
        ("rewards", lambda x: np.nan * x, "NaN"),
        ("next_states", lambda x: x[:, 1:], "same agents in the same order"),
        ("next_states", lambda x: np.inf * x, "make the whole row NaN"),
        ("next_states", lambda x: np.nan * x, "follow the same agents"),
    ],
)
def test_a_bad_log_is_refused(name, spoil, message):
    log = roads.arrays(30, 20)
    with pytest.raises(mf.InputError, match=message):
        fit(mf.AgentTransitions(**log | {name: spoil(log[name])}))


def test_each_estimator_names_the_other(data):
    with pytest.raises(mf.InputError, match="MFFQI"):
        fit(data)
    with pytest.raises(mf.InputError, match="MeanFieldControl"):
        mf.MFFQI().fit(mf.AgentTransitions(**roads.arrays(30, 20)))
