import pytest
from numpy.testing import assert_array_equal

from mf_scale.runtime import sampling


@pytest.mark.parametrize("most", [1, 7, 300, 2000])
def test_a_sample_is_the_start_of_one_order_whatever_the_blocks(monkeypatch, most):
    order = sampling.pick_rows(1000, 1000, 3)
    assert sorted(order) == list(range(1000)) != list(order)
    monkeypatch.setattr(sampling, "_BLOCK", 16)
    assert_array_equal(sampling.pick_rows(1000, most, 3), order[:most])
