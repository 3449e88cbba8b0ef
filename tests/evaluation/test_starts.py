"""Finding where a log's episodes begin."""

import numpy as np
import pytest

import mf_scale as mf
from mf_scale.config import Config
from mf_scale.evaluation.data import EvaluationData


def starts_of(levels, rows, noise, terminal=False, resampled=False):
    """What is found in 20 episodes that pass through `levels`, with their rows in that order."""
    rng, length = np.random.default_rng(0), len(levels) - 1
    agents = np.reshape(levels, (-1, 1, 1)) + noise * rng.standard_normal(
        (2, 20, length + 1, 30, 1)
    )
    states, following = agents[0, :, :-1], agents[int(resampled), :, 1:]
    step, episode = np.arange(20 * length)[rows] % length, np.arange(20 * length)[rows] // length
    ends = terminal & (step == length - 1)
    arrays = states[episode, step], 0 * step, step, following[episode, step], ends
    data = EvaluationData.of(mf.Transitions(*arrays, episodes=episode), Config.parse({}), None)
    return set(step[data.starts]), len(data.starts), len(data.doubts)


SHUFFLED = np.random.default_rng(0).permutation(100)


COUNTDOWN = [5, 4, 3, 2, 1, 0]


@pytest.mark.parametrize("rows", [slice(None), slice(None, None, -1), SHUFFLED])
def test_starts_are_found_in_any_order_if_populations_recur_exactly(rows):
    assert starts_of(COUNTDOWN, rows, 100) == ({0}, 20, 0)


@pytest.mark.parametrize(
    ("levels", "options"),
    [
        (COUNTDOWN, {"noise": 0.1, "terminal": True, "resampled": True}),
        ([0, 1, 2, 1, 2, 3], {"noise": 0}),
        ([0, 1, 2, 3, 4, 0], {"noise": 0}),
    ],
)
def test_otherwise_rows_out_of_order_are_doubted(levels, options):
    assert starts_of(levels, slice(None), **options) == ({0}, 20, 0)
    for rows in (slice(None, None, -1), SHUFFLED):
        assert starts_of(levels, rows, **options)[2] == 1


def test_so_are_pairs_of_steps_in_reverse():
    assert starts_of([0, 1, 2], slice(None, None, -1), 0.1, resampled=True)[2] == 1


@pytest.mark.parametrize("noise", [0, 0.1])
def test_a_missing_step_is_no_disorder(noise):
    assert starts_of(range(6), np.arange(100) % 5 != 2, noise) == ({0}, 20, 0)
