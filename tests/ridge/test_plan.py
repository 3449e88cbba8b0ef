"""Which solver is chosen."""

import pytest
import torch

from mf_scale.embedding.options import EmbeddingOptions
from mf_scale.ridge.plan import Size, SolverPlan
from mf_scale.runtime.memory import Budget


@pytest.mark.parametrize("memory", [2e10, 1e13])
@pytest.mark.parametrize(
    ("device", "rows", "solver"),
    [
        ("cpu", 4000, "direct"),
        ("cpu", 4001, "nystrom"),
        ("cuda", 200_000, "cg"),
        ("cuda", 200_001, "nystrom"),
    ],
)
def test_auto_follows_size_and_device_alone(device, rows, solver, memory):
    options = EmbeddingOptions(512, None, 0, None, Budget(memory, torch.device(device)))
    asked = dict.fromkeys(["solver", "centers", "backend"], "auto")
    assert SolverPlan.plan(options, Size(rows, 8, 3, True), **asked).solver == solver
