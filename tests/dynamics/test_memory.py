"""A fit on a problem whose pushes arrive one step late."""

import numpy as np
from numpy.testing import assert_array_equal

import mf_scale as mf
from tests import remembering, sample_table, samples

STEPS = samples.gaussians(4 * 12, 20, seed=5).reshape(4, 12, 20, 2)


def test_a_push_that_is_under_way_is_countered():
    controller = remembering.of_table().controller()
    centred = STEPS[:2, :2] - STEPS[:2, :2].mean(2, keepdims=True)
    controller.step(centred[0])
    assert controller.step(centred[1], taken=["heat", "idle"]).tolist() == ["idle", "heat"]


def test_a_saved_model_and_a_saved_controller_remember_alike(tmp_path):
    model, path, frame = remembering.of_table(), tmp_path / "saved.mf", sample_table.frame()
    model.save(path)
    loaded, running = mf.load(path), model.controller()
    assert_array_equal(loaded.q_values(frame), model.q_values(frame))
    loaded.controller().save(path)
    for agents in STEPS:
        resumed = mf.load(path)
        np.testing.assert_equal(vars(resumed.decide(agents)), vars(running.decide(agents)))
        resumed.save(path)
