"""A log's transitions as a decision problem, and the options for solving it."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from mf_scale.data.actions import ActionSet
from mf_scale.data.levers import Levers
from mf_scale.data.spaces import Range
from mf_scale.data.steps import Steps
from mf_scale.errors import InputError
from mf_scale.fqi.anderson import HISTORY
from mf_scale.fqi.bellman import Bellman, Horizon, greedy, natural_bounds
from mf_scale.parallel.partition import RowPartition
from mf_scale.ridge.footprint import Size
from mf_scale.ridge.plan import SolverOptions
from mf_scale.ridge.solvers import recycling


@dataclass(frozen=True, eq=False)
class IterationOptions:
    """None stands for "auto".

    Attributes:
        gamma: the discount. With a `horizon` it is the endless one, on which choices are tuned.
        ranges: those of the levers in `action_space`.
        is_plain: take the plain steps of Algorithm 1 from Q_0 = 0, without acceleration.
        has_floor: whether the automatic bounds truncate Q from below as well as from above.
    """

    gamma: float
    iterations: int | None
    tol: float
    initial_q: np.ndarray | None
    q_bounds: tuple[float, float] | None
    is_plain: bool
    has_floor: bool
    horizon: Horizon | None = None
    ranges: list[Range] | None = None

    def bounds(self, steps: Steps, gamma: float) -> tuple[float, float]:
        """The range that Q is truncated to."""
        # After k plain steps from zero, Q is a return that ends after k rewards. It needs the bounds
        # of an episode that can end.
        endless = not self.is_plain and not steps.terminal.any()
        low, high = natural_bounds(steps.reward, gamma, endless)
        return self.q_bounds or (low if self.has_floor else -math.inf, high)

    def for_solver(self, options: SolverOptions) -> SolverOptions:
        # A solve's error is magnified by 1 / (1 - gamma), and may then take a tenth of `tol`.
        tolerance = min(max(0.1 * self.tol * (1 - self.gamma), 1e-11), 1e-4)
        recycles = self.iterations is not None
        return replace(options, tolerance=tolerance, accuracy=self.tol, recycles=recycles)


@dataclass(frozen=True, eq=False)
class Problem:
    """The transitions on a device.

    Attributes:
        action_set, actions: the actions that occur in the log, and each transition's place among them.
        next_allowed: (n, A) flags for the actions that are allowed in each next state.
        bounds: the range that Q is truncated to.
    """

    steps: Steps
    options: IterationOptions
    action_set: ActionSet
    actions: Tensor
    next_allowed: Tensor | None
    bounds: tuple[float, float]

    @classmethod
    def of(
        cls,
        steps: Steps,
        allowed: np.ndarray | None,
        options: IterationOptions,
        device: torch.device,
        levers: Levers | None = None,
    ) -> "Problem":
        """`allowed` has a row for each population that the steps refer to."""
        if levers:
            steps, allowed = levers.snapped(steps, allowed)
        logged, action = steps.logged_actions()
        _require_shape(options.initial_q, (len(steps), len(logged)))
        next_allowed = None
        if allowed is not None:
            allowed = allowed[steps.next_state][:, logged]
            if (stuck := ~allowed.any(axis=1) & ~steps.terminal).any():
                raise InputError(
                    f"allowed leaves no logged action after transition {stuck.argmax()}; "
                    "allow one, or flag the transition as terminal."
                )
            next_allowed = torch.tensor(allowed, device=device)
        action_set = ActionSet(steps.labels[logged], levers)
        actions = torch.tensor(action, device=device)
        bounds = options.bounds(steps, options.gamma)
        return cls(steps, options, action_set, actions, next_allowed, bounds)

    @property
    def labels(self) -> np.ndarray:
        return self.action_set.labels

    @property
    def loadings(self) -> Tensor | None:
        loadings = self.action_set.loadings
        return None if loadings is None else torch.tensor(loadings, device=self.actions.device)

    def take(self, rows: np.ndarray) -> "Problem":
        """A sample of the transitions, with the whole log's labels and bounds."""
        allowed = None if self.next_allowed is None else self.next_allowed[rows]
        steps = self.steps.take(rows)
        return replace(self, steps=steps, actions=self.actions[rows], next_allowed=allowed)

    @property
    def is_survival(self) -> bool:
        """Whether all steps earn the same, until one ends."""
        rewards = self.steps.reward
        return bool(self.steps.terminal.any() and 0 < rewards.min() == rewards.max())

    def stage_bounds(self, steps_left: int) -> tuple[float, float]:
        """The range of Q so many steps before the deadline."""
        assert self.options.horizon
        shorter = self.options.horizon._replace(steps=steps_left)
        return self.options.bounds(self.steps, shorter.endless_gamma)

    def size(self, width: int = 1) -> Size:
        actions = len(self.labels)
        history = recycling.numbers_per_row(actions) if self.options.iterations else HISTORY
        return Size(len(self.steps), width, actions, has_queries=True, history=history)

    def bellman(self, partition: RowPartition) -> Bellman:
        """The Bellman operator on this rank's rows."""
        own, device = partition.own, self.actions.device
        rewards = torch.tensor(self.steps.reward[own], device=device)
        continues = torch.tensor(~self.steps.terminal[own], device=device)
        backup = greedy(None if self.next_allowed is None else self.next_allowed[own])
        return Bellman(rewards, continues, self.options.gamma, backup, self.bounds, partition)


def _require_shape(initial_q: np.ndarray | None, shape: tuple[int, int]) -> None:
    if initial_q is None:
        return
    if initial_q.shape not in ((), shape[1:], shape) or not np.isfinite(initial_q).all():
        raise InputError(
            f"initial_q must be finite, and a number, one per action {shape[1:]}, or Q at every "
            f"next state {shape}; it has shape {initial_q.shape}."
        )
