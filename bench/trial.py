"""Fit a random problem's log, and measure the policy beside the problem's rivals."""

import math
import time
import traceback
import warnings
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

import mf_scale as mf
from bench import random_problems
from bench.cache import cached
from bench.random_problems import GAMMA, Problem

_SOURCES = list(Path(random_problems.__file__).parent.glob("*.py"))
_MARGIN = 0.05


class Trial:
    """One fit, with these options. Each loss is measured when it is first asked for.

    A fit that raises prints its traceback and loses infinitely, so that it can flatter no table.
    """

    def __init__(self, problem: Problem, **options: Any) -> None:
        self.problem, log = problem, problem.log()
        model = mf.MFFQI(GAMMA, action_space=problem.action_space, progress=False, **options)
        start, cpu_start = time.perf_counter(), time.process_time()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", mf.DataWarning)
            try:
                self.model = model.fit(log)
            except Exception:
                traceback.print_exc()
                self.model = None
        self.seconds = time.perf_counter() - start
        self.cpu_seconds = time.process_time() - cpu_start
        self.warnings = [str(w.message) for w in caught if issubclass(w.category, mf.DataWarning)]

    @cached_property
    def loss(self) -> float:
        return self._loss_of(lambda model: model.controller().step)

    @cached_property
    def lone_loss(self) -> float:
        """That of `predict`, which is given no history."""
        return self._loss_of(lambda model: model.predict)

    @property
    def operator_loss(self) -> float:
        return self._reference(self.problem.operator_loss)

    @property
    def tracking_loss(self) -> float:
        return self._reference(self.problem.tracking_loss)

    @property
    def memoryless_loss(self) -> float:
        return self._reference(self.problem.memoryless_loss)

    @property
    def is_worse(self) -> bool:
        """Than the operator, by more than a margin."""
        return self.loss > self.operator_loss + _MARGIN

    def _loss_of(self, policy_of: Callable[[mf.MFFQI], Callable]) -> float:
        if self.model is None:
            return math.inf
        with warnings.catch_warnings(action="ignore", category=mf.DataWarning):
            return self.problem.loss(policy_of(self.model))

    def _reference(self, measure: Callable[[], float]) -> float:
        return cached((measure.__name__, self.problem.seed, self.problem.traits), _SOURCES, measure)
