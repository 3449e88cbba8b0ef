"""The random problems' optimum, logs and rivals, against answers found in other ways."""

import numpy as np
import pytest

from bench.random_problems import GAMMA, KINDS, PLAIN, Problem, Traits
from bench.random_problems.survey import Survey

EVERYTHING = {"delay": 2, "late": 2, "dimensions": 4, "shocks": True, "endings": True}


def returns(problem, choose, runs=3000):
    """Each run's discounted rewards, with real endings and late harm, and without Q*."""
    system, rng = problem.system, np.random.default_rng(0)
    state, weight, total = system.start(runs, rng), np.ones(runs), 0
    owed = np.zeros((runs, problem.traits.late))
    for _ in range(130):
        actions = choose(state)
        after = system.advance(state, actions, rng)
        ends = rng.random(runs) > system.survival(after.point)
        rewards, owed = system.settle(state, actions, after, owed, ends)
        state, total, weight = after, total + weight * rewards, weight * GAMMA * ~ends
    return total


@pytest.mark.parametrize(
    "traits",
    [
        {},
        EVERYTHING | {"context": "sharp clock", "period": 7},
        {"context": "weather", "levers": True},
    ],
    ids=["plain", "everything", "weather and levers"],
)
def test_a_loss_is_the_share_of_return_that_a_policy_gives_up(traits):
    problem, rng = Problem(3, **PLAIN | traits), np.random.default_rng(1)

    def best(state):
        return problem.optimum.scores(state).argmax(1)

    def at_random(state):
        return rng.integers(problem.system.actions, size=len(state.point))

    def threshold(state):
        return np.where(state.point[:, 0] > 0.3, problem.system.actions // 2, 0)

    top, bottom, between = (returns(problem, each).mean() for each in (best, at_random, threshold))
    assert top > max(bottom, between)
    assert problem.hidden_loss(best) == 0
    assert problem.hidden_loss(at_random, 1000) == pytest.approx(1, abs=0.06)
    expected = (top - between) / (top - bottom)
    assert problem.hidden_loss(threshold, 2000) == pytest.approx(expected, rel=0.08, abs=0.03)


@pytest.mark.parametrize("delay", [0, 1, 2])
def test_the_log_shows_an_action_working_after_its_delay(delay):
    rows = Problem(1, **PLAIN | {"delay": delay, "operator": "random", "agents": 2}).rows()
    level, acted = rows["hidden"].point[:, 0].reshape(40, -1), rows["actions"].reshape(40, -1) == 1
    change = np.diff(level)[:, 3:].ravel()
    effects = [np.corrcoef(change, acted[:, 3 - lag : -1 - lag].ravel())[0, 1] for lag in range(4)]
    assert np.argmin(effects) == delay
    assert min(effects) < -0.5


@pytest.mark.parametrize("late", [0, 3])
def test_the_log_charges_for_harm_as_late_as_it_says(late):
    problem = Problem(1, **PLAIN | {"late": late, "operator": "random", "agents": 2})
    rows = problem.rows()
    paid = (rows["rewards"] + problem.system.costs[rows["actions"]]).reshape(40, -1)[:, 4:]
    harm = problem.system.harm(rows["hidden"].point).reshape(40, -1)
    fits = [
        np.corrcoef(paid.ravel(), np.roll(harm, lag, 1)[:, 4:].ravel())[0, 1] for lag in range(5)
    ]
    assert np.argmin(fits) == late


def test_an_episode_stops_at_its_ending():
    rows = Problem(2, **PLAIN | {"endings": True, "operator": "idle", "agents": 2}).rows()
    ends = np.flatnonzero(rows["terminals"][:-1])
    assert len(ends) > 10
    assert (rows["episodes"][ends + 1] == rows["episodes"][ends] + 1).all()


@pytest.mark.parametrize("signal", ["moments", "embedding"])
def test_a_survey_shows_the_state_in_its_moments_or_only_in_its_shape(signal):
    points, rng = np.array([[0.1, 0.9], [0.9, 0.1]]), np.random.default_rng(0)
    traits = Traits.draw(0, **PLAIN | {"signal": signal, "agents": 20_000, "columns": 3})
    for seed in range(6):
        survey = Survey(traits, np.random.default_rng(seed))
        agents = survey.draw(points, np.zeros((2, len(survey.drifting))), rng)
        assert survey.read(agents) == pytest.approx(points, abs=0.06)
        moments = np.c_[agents.mean(1) / survey.units, agents.std(1) / survey.units]
        assert (np.ptp(moments, axis=0).max() < 0.05) == (signal == "embedding")


def test_memory_pays_where_a_cause_is_hidden_and_actions_are_late():
    problem = Problem(6, **PLAIN | {"hidden": True, "delay": 2, "operator": "random"})
    assert problem.tracking_loss() + 0.05 < problem.memoryless_loss() < 0.8
    assert problem.operator_loss() == pytest.approx(1, abs=0.15)


def test_levers_mean_the_same_in_the_log_and_in_the_loss():
    problem = Problem(0, **PLAIN | {"levers": True, "agents": 2})
    assert all(
        problem.action_space.contains((a[:1], int(a[1])))
        for a in problem.rows()["actions"][:50].astype("f")
    )
    for number, dose in list(enumerate(problem.system.doses))[::5]:
        expected = problem.hidden_loss(lambda state, a=number: np.full(len(state.point), a))
        assert problem.loss(lambda x, _, a=dose: np.tile(a, (len(x), 1))) == expected


def test_a_seed_fixes_the_log_and_fixing_a_trait_leaves_the_others():
    first, second = (Problem(5, agents=3, shape=(2, 9)).rows() for _ in range(2))
    np.testing.assert_equal(first, second)
    assert Traits.draw(5, hidden=True) == Traits.draw(5)._replace(hidden=True)
    with pytest.raises(ValueError, match="context must be one of"):
        Traits.draw(5, context="moon")


def test_the_development_seeds_hold_every_kind():
    drawn = [Traits.draw(seed) for seed in range(100)]
    for forms in KINDS.values():
        for name, value in forms[0].items():
            assert any(getattr(traits, name) == value for traits in drawn), (name, value)
