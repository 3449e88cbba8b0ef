"""What a policy needs in order to act on an episode's history."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Annotated

import numpy as np
import torch
from torch import Tensor

from mf_scale.dynamics.backup import AnchorSystem
from mf_scale.dynamics.planning.filtering import Filter
from mf_scale.embedding.summaries import Summaries
from mf_scale.fqi.iteration import FittedQ
from mf_scale.model.function import KernelFunction, Stages
from mf_scale.model.spec import ModelSpec
from mf_scale.ridge.uncertainty import Uncertainty
from mf_scale.runtime.devices import moved_to
from mf_scale.storage import Tree
from mf_scale.storage.records import Codec, from_tree, stored, to_tree

_ROWS_AT_ONCE = 1024


@stored()
@dataclass(frozen=True, eq=False)
class Memory:
    """A filter, and Q as a function of its beliefs. `uncertainty` is on the same points as Q."""

    filter: Filter
    function: KernelFunction
    uncertainty: Uncertainty

    def to(self, device: torch.device) -> "Memory":
        return replace(moved_to(self, device), function=self.function.to(device))

    def values(self, beliefs: Tensor, stage: np.ndarray | None = None) -> Tensor:
        """(m, A) values of Q."""
        return self.function.at(self.filter.points(beliefs), stage) + self.filter.bonuses(beliefs)

    def beliefs(
        self, seen: Tensor, sizes: Tensor, previous: np.ndarray, actions: np.ndarray
    ) -> Tensor:
        return beliefs_along(self.filter, seen, sizes, previous, actions)


def beliefs_along(
    tracker: Filter, seen: Tensor, sizes: Tensor, previous: np.ndarray, actions: np.ndarray
) -> Tensor:
    """(m, width) the belief at each row of a log, with all its episodes filtered side by side.

    Args:
        seen, sizes: as `Filter` takes them.
        previous: the row of each row's previous step, or -1 where an episode starts.
        actions: the number of the action that was taken at each row, or -1 if it is unknown.
    """
    beliefs = seen.new_zeros(len(seen) + 1, tracker.width)  # Row -1 stays zero.
    taken = torch.as_tensor(np.append(actions, -1)[previous], device=seen.device)
    # Sorted by their predecessors, the rows that follow any one row are a run.
    order = previous.argsort(kind="stable")
    starts = np.searchsorted(previous[order], np.arange(-1, len(seen) + 1))
    rows = order[: starts[1]]
    while len(rows):
        for own in np.split(rows, range(_ROWS_AT_ONCE, len(rows), _ROWS_AT_ONCE)):
            beliefs[own] = tracker(beliefs[previous[own]], seen[own], sizes[own], taken[own])
        counts = starts[rows + 2] - starts[rows + 1]
        rows = order[
            np.repeat(starts[rows + 2] - counts.cumsum(), counts) + np.arange(counts.sum())
        ]
    return beliefs[:-1]


def _load(tree: Tree) -> Memory:
    # The uncertainty needs the kernel, which the file holds only once.
    return from_tree(Memory, tree, kernel=from_tree(ModelSpec, tree["function"]["spec"]).kernel)


StoredMemory = Annotated[Memory, Codec(to_tree, _load)]


def split_memory(fitted: FittedQ, summaries: Summaries) -> tuple[FittedQ, Memory | None]:
    """Q of a lone population with its forecast, and the memory if the fit was on more than that."""
    system = fitted.system
    if not isinstance(system, AnchorSystem):
        return fitted, None
    forecast, averaging = system.review()
    if not (system.alone and system.plan.filter):
        return replace(fitted, system=replace(system, forecast=forecast)), None
    function, device = fitted.function(summaries), system.queries.device
    memory = Memory(moved_to(system.plan.filter, device), function, system.uncertainty(fitted.fit))
    tables: Iterable[Tensor] = [fitted.next_q]
    if stages := fitted.stages:
        each_stage = (slice(each, each + 1) for each in range(len(stages.intercepts)))
        tables = function.in_stages(system.queries, each_stage)
    lone, averaging = replace(system.alone(), forecast=forecast), averaging.to(device)
    coefficients, figures = [], []
    for table in tables:
        fit = lone.ridge.fit((averaging @ table).flatten())
        coefficients.append(fit.solution.coefficients.clone())
        figures.append([fit.intercept, fit.amplitude])
    stages = stages and Stages.of(coefficients, figures, averaging)
    return replace(fitted, system=lone, fit=fit, stages=stages), memory
