"""Runs in fitted dynamics."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from torch import Tensor

from mf_scale.dynamics.model.regressions import Dynamics, Outcomes

_FAR = 100  # A run stops there, so that it cannot overflow.


class Step(NamedTuple):
    """One step of m runs."""

    states: Tensor
    actions: Tensor
    outcomes: Outcomes


def simulate(
    dynamics: Dynamics,
    states: Tensor,
    choose: Callable[[Tensor], Tensor],
    rng: np.random.Generator,
    limits: tuple[Tensor, Tensor] | None = None,
) -> Iterator[Step]:
    """Runs never end. `choose` gives the numbers of the actions, and is called once for each step."""
    while True:
        actions = choose(states)
        outcomes = dynamics(states, dynamics.sample.design.effects[actions])
        yield Step(states, actions, outcomes)
        draws = outcomes.draws
        states = draws[rng.integers(len(draws), size=len(states)), np.arange(len(states))]
        states = states.clamp(*limits) if limits else states.clamp(-_FAR, _FAR)
