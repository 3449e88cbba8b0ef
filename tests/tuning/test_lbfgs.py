import numpy as np
from numpy.testing import assert_allclose
from threadpoolctl import threadpool_info, threadpool_limits

from mf_scale.tuning.lbfgs import descend


def test_a_descent_keeps_to_its_box_and_restores_the_thread_counts():
    with threadpool_limits(2, "blas"):
        before = threadpool_info()
        found = descend(lambda x: (x @ x, 2 * x), np.ones(2), np.array([[-1, 1], [0.5, 1]]))
        assert threadpool_info() == before
    assert_allclose(found.x, [0, 0.5], atol=1e-6)
