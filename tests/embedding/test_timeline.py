"""A log's time order is found from its populations."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import mf_scale as mf
from mf_scale.embedding.embedded import unpack
from mf_scale.embedding.repeats import original_steps
from mf_scale.embedding.timeline import Timeline
from tests import remembering, samples

ROWS = np.arange(120)
RUN, STEP = np.divmod(ROWS, 20)
VISITED = samples.gaussians(126, 10, seed=0)
BEFORE, AFTER = VISITED[ROWS + RUN], VISITED[ROWS + RUN + 1]
SHUFFLED = np.random.default_rng(0).permutation(ROWS)


def timeline(before, after, **given):
    zeros = np.zeros(len(before), int)
    data = mf.Transitions(before, zeros, zeros, after, **given)
    summaries, steps = unpack(mf.embed(data, features=2))
    return Timeline.of(summaries, steps, np.unique(original_steps(summaries, steps)))


def links(rows, before=BEFORE, after=AFTER, **columns):
    """The pairs of successive rows that are found when the log is given as `rows`."""
    given = {name: column[rows] for name, column in columns.items()}
    order, follows, _ = timeline(before[rows], after[rows], **given)
    assert_array_equal(np.sort(order), np.arange(len(rows)))
    return np.unique(np.c_[rows[order[:-1]], rows[order[1:]]][follows[1:]], axis=0).tolist()


def true_links(without=()):
    return [[row - 1, row] for row in ROWS[STEP > 0] if row not in without]


@pytest.mark.parametrize(
    "rows", [ROWS, ROWS[::-1], SHUFFLED, STEP.argsort(kind="stable"), np.tile(SHUFFLED, 2)]
)
def test_successors_are_found_in_any_order(rows):
    assert links(rows) == links(rows, episodes=RUN) == true_links()


def test_no_link_crosses_an_ending_or_an_episode():
    assert links(SHUFFLED, terminals=ROWS == 4) == true_links([5])
    assert links(SHUFFLED, episodes=ROWS // 10) == true_links(ROWS[::10])


def test_a_population_that_recurs_is_linked_only_within_its_episode():
    before, after = BEFORE.copy(), AFTER.copy()
    before[25] = after[24] = before[5]
    assert links(ROWS[::-1], before, after) == true_links([5, 25])
    assert links(ROWS[::-1], before, after, episodes=RUN) == true_links()


def test_a_loop_loses_no_row():
    after = AFTER.copy()
    after[19] = BEFORE[0]
    assert links(SHUFFLED, after=after)[-95:] == true_links()[19:]


@pytest.mark.parametrize("values", [10, 120, 500])
def test_independent_transitions_that_match_by_chance_stay_in_their_order(values):
    before, after = np.random.default_rng(0).integers(values, size=(2, 120, 1, 1)) * 1.0
    assert_array_equal(timeline(before, after).order, ROWS)


def test_a_shuffled_log_teaches_the_delay():
    agents, actions, rewards = remembering.delayed(2, runs=8, steps=21)
    columns = agents[:, :-1], actions[:, :-1], rewards[:, :-1], agents[:, 1:]
    rows = np.random.default_rng(0).permutation(160)
    data = mf.Transitions(*(np.concatenate(each)[rows] for each in columns))
    assert remembering.fit(data).fitted_.memory.filter.layout.lags == 1
