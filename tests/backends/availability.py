"""Which backend can run where."""

import pytest


def require(backend, device):
    if backend == "numba" and device.type != "cpu":
        pytest.skip("numba runs on a CPU")
    if backend == "triton":
        is_interpreted = pytest.importorskip("triton").knobs.runtime.interpret
        if device.type == "cpu" and not is_interpreted:
            pytest.skip("Triton runs on the GPU here")
