"""Which solver is chosen."""

import pytest
import torch

from mf_scale.ridge.footprint import Size
from mf_scale.ridge.plan import SolverOptions, plan_solver
from mf_scale.runtime.memory import Budget


@pytest.mark.parametrize("memory", [2e10, 1e13])
@pytest.mark.parametrize(
    ("device", "rows", "solver"),
    [
        ("cpu", 4000, "direct"),
        ("cpu", 4001, "nystrom"),
        ("cuda", 16_384, "direct"),
        ("cuda", 16_385, "nystrom"),
    ],
)
def test_auto_follows_size_and_device_alone(device, rows, solver, memory):
    options = SolverOptions(Budget(memory, torch.device(device)))
    assert plan_solver(options, Size(rows, 8, 3, True)).method == solver
