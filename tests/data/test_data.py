import numpy as np
import pytest
from numpy.testing import assert_array_equal

import mf_scale as mf
from tests import samples

VISITED = np.arange(5.0).reshape(5, 1, 1)


def listed(data):
    columns = (
        data.states.values.ravel(),
        data.actions,
        data.rewards,
        data.next_states.values.ravel(),
        data.terminals,
    )
    return list(zip(*(column.tolist() for column in columns), strict=True))


@pytest.mark.parametrize(
    ("actions", "rewards"),
    [
        (["a", "b", None, "c", None], [1, 2, None, 3, np.nan]),
        (["a", "b", "unused", "c", ""], [1, 2, 0, 3, 0]),
        (["a", "b", "c"], [1, 2, 3]),
    ],
)
def test_an_episodes_end_is_a_cut_off(actions, rewards):
    data = mf.Transitions.from_trajectories(VISITED, actions, rewards, episodes=[9, 9, 9, 4, 4])
    assert listed(data) == [(0, "a", 1, 1, False), (1, "b", 2, 2, False), (3, "c", 3, 4, False)]


def test_interleaved_episodes():
    data = mf.Transitions.from_trajectories(VISITED, [7] * 5, range(5), episodes=list("xyxyx"))
    assert listed(data) == [(0, 7, 0, 2, False), (1, 7, 1, 3, False), (2, 7, 2, 4, False)]


def test_a_flagged_last_step_is_a_final_transition_or_a_final_state():
    data = mf.Transitions.from_trajectories(
        VISITED,
        [0, 0, 1, 0, None],
        [1, 2, 3, 4, None],
        episodes=[0, 0, 0, 1, 1],
        terminals=[0, 0, 1, 0, 1],
    )
    assert listed(data) == [
        (0, 0, 1, 1, False),
        (1, 0, 2, 2, False),
        (2, 1, 3, 2, True),
        (3, 0, 4, 4, True),
    ]


def test_large_arrays_are_not_copied():
    log = samples.log()
    data = mf.Transitions(**log)
    assert np.shares_memory(data.states.values, log["states"])
    assert np.shares_memory(data.next_states.values, log["next_states"])


def test_all_the_weights_of_a_population_of_millions_count():
    sizes = [5, 2**21, 7]
    weights = np.repeat([1.0, 2.0, 3.0], sizes)
    agents, offsets = np.zeros((len(weights), 1), "f"), np.cumsum([0, *sizes])
    assert_array_equal(mf.Populations(agents, offsets, weights=weights).mean_weights(), [1, 2, 3])


def test_selecting_populations():
    parts = samples.ragged(5)
    weights = [np.abs(part[:, 0]) for part in parts]
    chosen = mf.Populations(parts, weights=weights, context=np.arange(5))[[3, 0]]
    assert_array_equal(chosen.values, np.concatenate([parts[3], parts[0]]))
    assert_array_equal(chosen.weights, np.concatenate([weights[3], weights[0]]))
    assert chosen.sizes.tolist() == [len(parts[3]), len(parts[0])]
    assert chosen.context.tolist() == [[3], [0]]
