"""Learning under a rule that the log did not keep."""

import numpy as np
import pytest

import mf_scale as mf


def seen(rng, need, left):
    agents = need[:, None, None] + 0.3 * rng.normal(size=(len(need), 50, 1))
    return mf.Populations(
        agents, context=left, allowed=np.column_stack([np.ones_like(left), left > 0])
    )


def test_a_budget_is_saved_for_when_it_is_worth_most():
    """Acting earns the need, which is drawn afresh from 0 to 1, and uses up one of the turns left."""
    rng, gamma = np.random.default_rng(0), 0.9
    (need, later) = rng.random((2, 900))
    left = rng.integers(3, size=900)
    acts = rng.integers(2, size=900)
    log = seen(rng, need, left), acts, need * acts, seen(rng, later, (left - acts).clip(min=0))
    with pytest.raises(mf.InputError, match="allowed_binds='policy'"):
        mf.Transitions(*log)
    model = mf.MFFQI(gamma).fit(mf.Transitions(*log, allowed_binds="policy"))
    # With one turn left, V = E max(need, gamma V), and it is best to act above gamma V.
    threshold = (1 - (1 - gamma**2) ** 0.5) / gamma
    probes = seen(rng, threshold + np.array([-0.17, 0.17, 0.17]), np.array([1, 1, 0]))
    assert model.predict(probes).tolist() == [0, 1, 0]
