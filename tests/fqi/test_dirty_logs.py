"""A log with an ordinary fault gives the clean log's policy, or a warning that names the fault."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import mf_scale as mf
from mf_scale.data.outliers import far_rewards
from mf_scale.embedding.embedded import unpack
from mf_scale.embedding.repeats import original_steps
from mf_scale.policy.clocks import clock_warnings
from tests import alarms, samples

ROWS = np.arange(200)
LOG = samples.log(200)
LOG["rewards"] += 0.05 * np.random.default_rng(0).standard_normal(200)


def transitions(rows=ROWS, **changes):
    return mf.Transitions(**{name: column[rows] for name, column in (LOG | changes).items()})


def summarised(data):
    return unpack(mf.embed(data, features=2))


@pytest.fixture(scope="module")
def clean():
    return mf.MFFQI(0.9).fit(transitions())


@alarms.short_log
@alarms.poor_policy
@pytest.mark.parametrize("rows", [np.tile(ROWS, 3), np.r_[ROWS[:150], ROWS[50:]]])
def test_repeats_do_not_fool_the_tuning(clean, probes, rows):
    model, expected = mf.MFFQI(0.9).fit(data := transitions(rows)), clean.q_values(probes)
    assert 0.5 < model.settings_["ridge"] / clean.settings_["ridge"] < 2
    assert (model.q_values(probes) - expected).std() < 0.15 * expected.std()
    assert model.decide(samples.log(200, seed=1)["states"]).flagged.mean() < 0.1
    assert not any("unlike those" in doubt for doubt in mf.evaluate(model, data).doubts)


def test_repeats_do_not_fool_a_regression():
    rows, fresh = np.tile(ROWS, 2), samples.log(200, seed=1)
    noisy = LOG["rewards"] + 0.1 * np.random.default_rng(4).standard_normal(200)
    model = mf.DistributionRidge().fit(LOG["states"][rows], noisy[rows])
    assert model.score(fresh["states"], fresh["rewards"]) > 0.85


def test_copies_are_found_in_another_order_and_precision():
    rows = np.random.default_rng(1).integers(200, size=300)
    both = {name: np.concatenate([each, each[rows]]) for name, each in LOG.items()}
    for name in ("states", "next_states"):
        both[name][200:] = both[name][200:, ::-1].round(4)
    both["rewards"][200:] = both["rewards"][200:].round(3)
    found = original_steps(*summarised(mf.Transitions(**both)))
    assert (found == np.r_[ROWS, rows]).mean() > 0.97


def test_states_that_recur_by_nature_are_no_copies():
    state, action, reward = np.random.default_rng(2).integers(3, size=(3, 200))
    data = mf.Transitions(state[:, None, None], action, reward, state[:, None, None])
    assert_array_equal(original_steps(*summarised(data)), ROWS)


@pytest.mark.parametrize("offset", [1e6, 1e10, -1e10])
def test_an_offset_in_the_rewards_changes_nothing(clean, probes, offset):
    model = mf.MFFQI(0.9).fit(transitions(rewards=LOG["rewards"] + offset))
    assert_allclose(model.q_values(probes) - 10 * offset, clean.q_values(probes), atol=0.01)
    noise = [each.summary()["data"]["sampling_noise"] for each in (model, clean)]
    assert noise[0] == pytest.approx(noise[1], rel=0.05)


@pytest.mark.parametrize(("rows", "value"), [([7], 99), ([7, 50, 90], -999)])
def test_a_glitched_reward_is_refused(rows, value):
    data = transitions(rewards=np.where(np.isin(ROWS, rows), value, LOG["rewards"]))
    with pytest.raises(mf.InputError, match=f"transition 7 has the reward {value},.*outliers="):
        mf.MFFQI(0.5, **samples.FIXED).fit(data)


@pytest.mark.parametrize("rows", [[7], [7, 50, 90]])
def test_rewards_that_may_be_real_get_a_warning(rows):
    data = transitions(rewards=np.where(np.isin(ROWS, rows), 6, LOG["rewards"]))
    with pytest.warns(mf.DataWarning) as said:
        mf.MFFQI(0.5, **samples.FIXED).fit(data)
    assert any("transition 7 has the reward 6," in str(each.message) for each in said)


def test_a_glitch_is_named_among_sparse_rewards_and_at_an_episodes_end():
    for rewards, ends in ((ROWS % 30 == 0, None), (LOG["rewards"], ROWS % 25 == 7)):
        log = LOG | {"rewards": np.where(ROWS == 7, 99, rewards), "terminals": ends}
        data = mf.Transitions(**log)
        assert far_rewards(data.rewards, data.terminals)[:2] == (7, 99)


def test_rare_and_skewed_rewards_are_no_glitches():
    rng, is_goal = np.random.default_rng(3), ROWS % 70 == 0
    for changes in (
        {"rewards": is_goal * 100.0},
        {"rewards": rng.lognormal(size=200)},
        {"rewards": LOG["rewards"] + 100 * is_goal, "terminals": is_goal},
    ):
        data = transitions(**changes)
        assert far_rewards(data.rewards, data.terminals) is None


def with_column(before, after):
    def stamped(states, values):
        return [
            pd.DataFrame(each).assign(when=value)
            for each, value in zip(states, values, strict=True)
        ]

    ends = {
        "states": stamped(LOG["states"], before),
        "next_states": stamped(LOG["next_states"], after),
    }
    return mf.Transitions(**LOG | ends)


@pytest.mark.parametrize(
    ("before", "after", "is_clock"),
    [
        (1.7e9 + 900 * ROWS, 1.7e9 + 900 * (ROWS + 1), True),
        (1.7e9 + 900 * ROWS, 1.7e9 + 900 * ROWS, True),
        (45_000 + ROWS % 20, 45_001 + ROWS % 20, True),
        (1.7e9 + 86_400 * (ROWS // 10), 1.7e9 + 86_400 * (ROWS // 10), True),
        (30 + ROWS % 10, 31 + ROWS % 10, False),
        (ROWS // 8, (ROWS + 1) // 8, True),
        (ROWS % 20, ROWS % 20 + 1, False),
        (ROWS % 24, (ROWS + 1) % 24, False),
        (ROWS // 50, ROWS // 50, False),
    ],
    ids=[
        "seconds",
        "a stamp",
        "ten towns' dates",
        "each episode's date",
        "age",
        "days",
        "an episode's steps",
        "hours",
        "a setting",
    ],
)
def test_what_counts_as_a_clock(before, after, is_clock):
    found = clock_warnings(*summarised(with_column(before, after)), seed=0)
    assert ["when only ever rises" in str(each) for each in found] == [True] * is_clock


def test_a_fit_names_a_clock_in_the_context():
    ends = {"states": ROWS, "next_states": ROWS + 1}
    timed = {name: mf.Populations(LOG[name], context=time) for name, time in ends.items()}
    with pytest.warns(mf.DataWarning, match="context 0 only ever rises"):
        mf.MFFQI(0.5).fit(mf.Transitions(**LOG | timed))
