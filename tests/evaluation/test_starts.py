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


@pytest.mark.parametrize("rows", [slice(None), slice(None, None, -1), SHUFFLED])
def test_starts_are_found_in_any_order(rows):
    countdown = [5, 4, 3, 2, 1, 0]
    assert starts_of(countdown, rows, 0.1, terminal=True, resampled=True) == ({0}, 20, 0)
    assert starts_of(countdown, rows, 100) == ({0}, 20, 0)
    assert starts_of([0, 1, 2, 1, 2, 3], rows, 0) == ({0}, 20, 0)


def test_starts_that_cannot_be_found_are_doubted():
    circuit = [0, 1, 2, 3, 4, 0]
    assert starts_of(circuit, slice(None), 0) == ({0}, 20, 0)
    assert starts_of(range(6), np.arange(100) % 5 != 2, 0) == ({0}, 20, 0)
    assert starts_of(circuit, SHUFFLED, 0)[2] == 1
