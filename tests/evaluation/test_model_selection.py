"""`MFFQI` in scikit-learn's searches."""

import numpy as np
import pytest
from sklearn.model_selection import GridSearchCV

import mf_scale as mf
from tests import samples


def test_folds_keep_episodes_whole():
    episodes = np.random.default_rng(0).integers(20, size=100)
    data = mf.Transitions(**samples.log(count=100, agents=2), episodes=episodes)
    folds = list(mf.EpisodeSplit(4).split(data))
    assert sorted(np.concatenate([held for _, held in folds])) == list(range(100))
    assert not any(set(episodes[kept]) & set(episodes[held]) for kept, held in folds)


def test_a_search_rejects_a_ridge_that_hides_the_state():
    rng = np.random.default_rng(0)
    levels, actions = rng.uniform(-1, 1, (2, 240, 1, 1)), rng.integers(2, size=240)
    states, following = levels + 0.1 * rng.normal(size=(2, 240, 20, 1))
    data = mf.Transitions(states, actions, actions * (levels[0, :, 0, 0] + 0.3), following)
    model = mf.MFFQI(0, features=16, view="moments", outer={"name": "rbf", "lengthscale": 5})
    search = GridSearchCV(model, {"ridge": [1e3, 1e-4]}, cv=mf.EpisodeSplit(2), error_score="raise")
    # The true values are the means of level + 0.3, and of its positive part.
    assert search.fit(data).cv_results_["mean_test_score"] == pytest.approx([0.3, 0.4225], abs=0.06)
    assert search.best_estimator_.ridge == 1e-4
