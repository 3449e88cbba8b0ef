"""What fitted Q-evaluation regresses on: the kernel at some centres, a constant, and `Balancing`."""

from collections.abc import Iterator
from functools import cache, cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from mf_scale.coverage.behaviour import FOLDS
from mf_scale.evaluation.balancing import Balancing
from mf_scale.evaluation.data import EvaluationData
from mf_scale.evaluation.policies import Choices
from mf_scale.model.spec import Hyperparameters
from mf_scale.ridge.basis import Basis, Centres
from mf_scale.ridge.pairs import Columns, Pairs
from mf_scale.runtime.blocks import spans, tile_rows

_CENTRES = Centres(512, 1024)
_LEAST_BLOCK = 1024


class Features:
    """`points` are the kernel's input before and after each step, and `classes` its actions.

    Attributes:
        shared: how many features are the same for every policy. The balancing ones follow them.
        whitening: turns all the features into ones whose coefficients have an even prior.
    """

    def __init__(
        self,
        data: EvaluationData,
        tuned: Hyperparameters,
        balancing: Balancing,
        points: list[Tensor],
        classes: np.ndarray,
    ) -> None:
        self.data, self.balancing, self.points, self.classes = data, balancing, points, classes
        kernel, pairs = tuned.spec.kernel, Pairs(points[0], self.tensor(classes))
        basis = Basis.choose(kernel, pairs, _CENTRES, tuned.ridge, data.seed)
        self._columns = Columns(kernel, basis.centres)
        (factors,) = kernel.factors(basis.centres)
        # The last row is for an action that the log lacks, which has only what all actions share.
        factors = pad(factors, (0, 0, 0, 1), value=tuned.spec.share * kernel.variance)
        self.factors, self.shared = pad(factors, (0, 1), value=1.0), len(basis) + 1
        others = factors.new_ones(1 + balancing.width).diag()
        self.whitening = torch.block_diag(basis.whitening, others)

    def blocks(self, rows: np.ndarray) -> Iterator["Block"]:
        most = max(tile_rows(self.whitening), _LEAST_BLOCK)
        for fold in range(FOLDS):
            own = rows[self.data.fold[rows] == fold]
            yield from (Block(self, own[span], fold) for span in spans(len(own), most))

    def of_states(self, points: Tensor) -> Tensor:
        """The shared features, without the `factors` of any action."""
        return pad(self._columns.uncoupled(points)[0], (0, 1), value=1.0)

    def mean_factors(self, policy: Choices, refit: int, numbers: np.ndarray) -> Tensor:
        """Those of the actions that a policy takes at these populations."""
        chances = policy.at(numbers, refit) if policy.tables else np.ones((len(numbers), 1))
        used = np.flatnonzero(chances.any(axis=0))
        taken = self.tensor(chances[:, used]).double()
        return torch.column_stack([taken, 1 - taken.sum(1)]) @ self.factors[np.append(used, -1)]

    def tensor(self, array: np.ndarray) -> Tensor:
        return torch.tensor(array, device=self.points[0].device)


class Block:
    """The features of some `rows` of one `fold`. All policies share its kernel values."""

    def __init__(self, features: Features, rows: np.ndarray, fold: int) -> None:
        self._features, self.rows, self.fold = features, rows, fold
        self._states = cache(lambda end: features.of_states(features.points[end][rows]))

    @cached_property
    def whitened(self) -> Tensor:
        """The shared features of the logged pairs."""
        shared = self._features.shared
        return self._taken @ self._features.whitening[:shared, :shared]

    @cached_property
    def _taken(self) -> Tensor:
        return self._states(0) * self._features.factors[self._features.classes[self.rows]]

    def logged(self, policy: Choices, whitened: bool = False) -> Tensor:
        """At the logged pairs."""
        own = self._features.tensor(self._features.balancing.logged(policy, self.rows))
        return torch.cat([self.whitened if whitened else self._taken, own], dim=1)

    def under(self, policy: Choices, stage: Choices, refit: int, end: int) -> Tensor:
        """At the states (0) or next states (1), averaged over the actions of one of its stages."""
        features = self._features
        factors = features.mean_factors(stage, refit, features.data.ends[end][self.rows])
        own = features.tensor(features.balancing.under(policy, stage, self.rows, end))
        return torch.cat([factors.mul_(self._states(end)), own], dim=1)
