"""`DistributionRidge` over several ranks, and from a checkpoint."""

import numpy as np
import pytest
import torch.distributed as dist
from numpy.testing import assert_allclose, assert_array_equal

import mf_scale as mf
from mf_scale.tuning.tuner import Tuner
from tests import samples
from tests.parallel.ranks import run
from tests.shards import PROBES

POPULATIONS = samples.gaussians(150, 30)
Y = np.sin(2 * POPULATIONS[:, :, 0].mean(1))
SOLVERS = [{"solver": "direct"}, {"solver": "cg"}, {"centers": 40}]


def fit(options, y=Y, **how):
    model = mf.DistributionRidge(features=16, view="raw", backend="torch", device="cpu", **options)
    return model.fit(POPULATIONS, y, **how).predict(PROBES), model.summary()


def fit_with_every_solver():
    return [fit(options, distributed=True) for options in SOLVERS]


def test_ranks_give_the_answer_of_one_process():
    for options, *outcomes in zip(SOLVERS, *run(2, fit_with_every_solver), strict=True):
        for values, summary in outcomes:
            assert summary["job"]["ranks"] == 2
            assert_allclose(values, fit(options)[0], atol=1e-5)


def fit_on_one_rank():
    return fit({})[1] if dist.get_rank() == 1 else {}


def test_by_default_a_fit_stays_in_its_process():
    idle, summary = run(2, fit_on_one_rank)
    assert (idle, summary["data"]["populations"], "job" in summary) == ({}, 150, False)


def test_a_checkpoint_spares_the_embedding_and_the_tuning(tmp_path, monkeypatch):
    expected, first = fit({}, checkpoint=tmp_path)
    monkeypatch.delattr(Tuner, "improve")
    values, again = fit({}, checkpoint=tmp_path)
    assert first["job"]["shards"] == {"embedded": 1, "resumed": 0}
    assert again["job"]["shards"] == {"embedded": 0, "resumed": 1}
    assert_array_equal(values, expected)
    with pytest.raises(mf.InputError, match="differs in the data's targets"):
        fit({}, Y + 1, checkpoint=tmp_path)
