"""An embedded batch as a fitted Q-iteration problem."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mf_scale.data.arrays import as_numbers, to_numpy
from mf_scale.data.steps import Steps
from mf_scale.embedding.summaries import Summaries
from mf_scale.errors import InputError
from mf_scale.fqi.anderson import Anderson
from mf_scale.fqi.bellman import Bellman, State, greedy, iterate, natural_bounds
from mf_scale.parallel.partition import UNSHARED, RowPartition
from mf_scale.ridge.pairs import Pairs
from mf_scale.ridge.plan import SolverPlan
from mf_scale.ridge.prepare import Hyperparameters, Regression
from mf_scale.runtime.options import checked_gamma, is_auto, positive_number, whole_number
from mf_scale.runtime.sampling import pick_rows
from mf_scale.tuning.options import ModelOptions
from mf_scale.tuning.tuner import ROUNDS, Tuner

_TUNING_ROWS = 2048
_MOST_TUNING_STEPS = 60  # Bellman steps before each round of tuning.


@dataclass(frozen=True, eq=False)
class IterationOptions:
    """The iteration's options. None stands for "auto"."""

    gamma: float
    iterations: int | None
    tol: float
    initial_q: np.ndarray | None
    q_bounds: tuple[float, float] | None

    @classmethod
    def parse(
        cls,
        steps: Steps,
        *,
        gamma: Any,
        iterations: Any,
        tol: Any,
        initial_q: Any,
        q_bounds: Any,
        **_: Any,
    ) -> "IterationOptions":
        shape = (len(steps), len(np.unique(steps.action)))
        return cls(
            checked_gamma(gamma),
            None if is_auto(iterations) else whole_number("iterations", iterations),
            1e-3 if is_auto(tol) else positive_number("tol", tol),
            None if is_auto(initial_q) else _parse_initial_q(initial_q, shape),
            None if is_auto(q_bounds) else _parse_bounds(q_bounds),
        )

    @property
    def solver_tolerance(self) -> float:
        """Each solve's error is paid 1 / (1 - gamma) times over, and may take a tenth of `tol`."""
        return min(max(0.1 * self.tol * (1 - self.gamma), 1e-11), 1e-4)


class Problem:
    """The transitions on a device, with actions renumbered to those that were logged."""

    def __init__(
        self,
        vectors: Summaries,
        steps: Steps,
        options: IterationOptions,
        paper: bool,
        engine: SolverPlan,
    ) -> None:
        self.vectors, self.steps, self.options = vectors, steps, options
        self.engine = engine
        logged, action = np.unique(steps.action, return_inverse=True)
        self.labels = steps.labels[logged]
        self.actions, self.rewards = self._tensor(action), self._tensor(steps.reward)
        self.next_allowed = None
        if vectors.allowed is not None:
            allowed = vectors.allowed[steps.next_state][:, logged]
            if (stuck := ~allowed.any(axis=1) & ~steps.terminal).any():
                raise InputError(
                    f"allowed leaves no logged action after transition {stuck.argmax()}; "
                    "allow one, or flag the transition as terminal."
                )
            self.next_allowed = self._tensor(allowed)
        # Plain steps from Q_0 = 0 pass through finite horizons, which need the wider bounds.
        self.is_plain = paper or options.iterations is not None
        endless = not self.is_plain and not steps.terminal.any()
        low, high = natural_bounds(self.rewards, options.gamma, endless)
        self.bounds = options.q_bounds or (-math.inf if paper else low, high)

    def bellman(self, rows: Any = slice(None), group: RowPartition = UNSHARED) -> Bellman:
        backup = greedy(None if self.next_allowed is None else self.next_allowed[rows])
        continues = self._tensor(~self.steps.terminal[rows])
        return Bellman(
            self.rewards[rows], continues, self.options.gamma, backup, self.bounds, group
        )

    def start(self, bellman: Bellman) -> State:
        """The first targets, from Q_0."""
        initial_q = self.options.initial_q
        if initial_q is None:
            initial_q = np.array(0.0 if self.is_plain else bellman.constant_solution())
        if initial_q.ndim == 2:
            initial_q = initial_q[bellman.group.own]
        state = self._start_from(bellman, initial_q)
        return state if self.is_plain else replace(state, anderson=Anderson(), slack=1e-3)

    def regression(
        self,
        setting: Hyperparameters,
        pessimism: float,
        engine: SolverPlan,
        rows: Any = slice(None),
        group: RowPartition = UNSHARED,
        read: Callable[[np.ndarray], Tensor] | None = None,
    ) -> Regression:
        """From the logged pairs to Q at the next states. `read` gives populations' points."""
        space, ridge = setting
        read = read or partial(space.read, self.vectors, budget=engine.budget)
        states = read(self.steps.state[rows])
        next_states = read(self.steps.next_state[rows][group.own])
        ridge *= len(self.steps) / len(states)  # A sample keeps the batch's n * ridge.
        pairs, tolerance = Pairs(states, self.actions[rows]), self.options.solver_tolerance
        # The centres follow the seed that `settings_` keeps.
        engine = replace(engine, seed=self.vectors.embedder.seed)
        return Regression(space, ridge, pairs, engine, tolerance, next_states, pessimism, group)

    def tune(self, options: ModelOptions) -> Tuner:
        """Alternate Bellman steps on a sample with tuning, so the full system is built only once.

        The steps come first. A bare reward is often too sparse or too exact to tune Q on.
        """
        steps, engine = self.steps, self.engine
        reached = np.where(steps.terminal, steps.state, steps.next_state)  # Ignoring any filler.
        tuner = Tuner(options, self.vectors, steps.state, self.actions, engine, reached)
        if not tuner.has_choices:
            return tuner
        rows = pick_rows(len(steps), _TUNING_ROWS, engine.seed)  # They begin with the tuner's.
        bellman = self.bellman(rows)
        targets = self._start_from(bellman, np.array(bellman.constant_solution())).targets
        count = min(round(1.5 / (1 - self.options.gamma)), _MOST_TUNING_STEPS)
        if options.paper:  # It has no intercept, so a guessed ridge would drag Q toward zero.
            tuner.improve(targets[: len(tuner.rows)])
        for _ in range(ROUNDS):
            state = State(targets)
            regression = self.regression(
                tuner.setting, options.pessimism, engine.for_tuning(len(rows)), rows
            )
            if iterate(state, bellman, regression, count, tol=0) == "steps done":
                targets = state.targets
            tuner.improve(targets[: len(tuner.rows)])
        return tuner

    def describe(self) -> dict[str, Any]:
        used = np.union1d(self.steps.state, self.steps.next_state)
        return {
            "transitions": len(self.steps),
            "agent_states": int(self.vectors.sizes[used].sum()),
            "columns": len(self.vectors.embedder.centre),
            **(schema.describe() if (schema := self.vectors.schema) else {}),
            "embeddings_on_disk": self.vectors.is_on_disk,
            "actions": self.labels.tolist(),
            "action_counts": self.actions.bincount().tolist(),
        }

    def report(self, bellman: Bellman, state: State, stopped: str) -> dict[str, Any]:
        """How the iteration ended."""
        assert state.fit is not None
        assert state.next_q is not None
        return {
            "gamma": self.options.gamma,
            "steps": len(state.errors),
            "stopped": stopped,
            "converged": state.errors[-1] <= self.options.tol and state.fit.solution.converged,
            "estimated_error": state.errors[-1],
            "q_bounds": [end if math.isfinite(end) else None for end in self.bounds],
            "ran_to_bound": bellman.ran_to_bound(state.next_q),
        }

    def _start_from(self, bellman: Bellman, initial_q: np.ndarray) -> State:
        next_q = self._tensor(initial_q).expand(len(bellman.rewards), len(self.labels))
        return State(bellman.targets(next_q))

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.tensor(array, device=self.engine.budget.device)


def _parse_initial_q(given: Any, shape: tuple[int, int]) -> np.ndarray:
    if given is None or callable(given):
        raise InputError(f"initial_q is {given!r}; give 'auto', a number or an array of numbers.")
    initial_q = to_numpy(as_numbers("initial_q", given)).astype(np.float64, order="C")
    if initial_q.shape not in ((), shape[1:], shape) or not np.isfinite(initial_q).all():
        raise InputError(
            f"initial_q must be finite, and a number, one per action {shape[1:]}, or Q at every "
            f"next state {shape}; it has shape {initial_q.shape}."
        )
    return initial_q


def _parse_bounds(given: Any) -> tuple[float, float]:
    ends = (None, None) if given is None else given
    if isinstance(ends, Sequence | np.ndarray) and len(ends) == 2:
        low = -math.inf if ends[0] is None else ends[0]
        high = math.inf if ends[1] is None else ends[1]
        if isinstance(low, Real) and isinstance(high, Real) and float(low) < float(high):
            return float(low), float(high)
    raise InputError(
        f"q_bounds is {given!r}; give (low, high) with low < high, and None for no bound."
    )
