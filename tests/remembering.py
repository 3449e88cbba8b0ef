"""A model with memory, for the tests of acting on a history."""

from copy import copy
from dataclasses import dataclass, replace
from functools import partial

import torch

from mf_scale.dynamics.filtering import Filter
from mf_scale.fqi.memory import Memory
from mf_scale.storage.records import from_tree, stored


@stored()
@dataclass(frozen=True, eq=False)
class Fading:
    """A belief that depends on every earlier population, size and action."""

    pushes: torch.Tensor
    rate: float

    @property
    def width(self):
        return self.pushes.shape[1]

    def __call__(self, beliefs, seen, sizes, taken):
        return self.rate * beliefs + seen * (sizes / (sizes + 1))[:, None] + self.pushes[taken + 1]

    def points(self, beliefs):
        return beliefs / 2

    def to(self, device):
        return replace(self, pushes=self.pushes.to(device))


def with_memory(model):
    """A copy of the model that remembers."""
    policy, model = model.fitted_, copy(model)
    function, generator = policy.function, torch.Generator().manual_seed(0)
    shape = len(policy.labels) + 1, function.spec.view.width
    pushes = 0.3 * torch.randn(shape, generator=generator, dtype=torch.float64)
    uncertainty = policy.uncertainty or function.pessimism.uncertainty
    model.fitted_ = replace(policy, memory=Memory(Fading(pushes, 0.5), function, uncertainty))
    return model


def allow_loading(monkeypatch):
    monkeypatch.setattr(Filter, "from_tree", partial(from_tree, Fading), raising=False)
