"""The regression alone: from a population to one or more numbers."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from sklearn.base import MultiOutputMixin
from torch import Tensor

from mf_scale.data.targets import Targets
from mf_scale.errors import InputError
from mf_scale.estimators.base import Regressor
from mf_scale.estimators.sets import SetModel
from mf_scale.model.function import KernelFunction
from mf_scale.ridge.error_bars import DeferredBars, ErrorBars
from mf_scale.ridge.fit import FittedTargets
from mf_scale.ridge.pairs import Pairs
from mf_scale.runtime.blocks import joined
from mf_scale.runtime.shrinking import explaining_exhaustion
from mf_scale.storage.files import PathLike
from mf_scale.storage.records import stored


@stored()
class FittedRidge(NamedTuple):
    function: KernelFunction
    bars: ErrorBars | DeferredBars | None = None

    def to(self, device: torch.device) -> "FittedRidge":
        return self._replace(function=self.function.to(device))


@dataclass(eq=False, repr=False)
class DistributionRidge(MultiOutputMixin, Regressor, SetModel):
    """Kernel ridge regression on mean embeddings, for (m,) or (m, c) targets. Other options are `MFFQI`'s.

    Args:
        by: the column of a long table that names each row's population.
        use_size: let the model see how many members a population has; "auto" does if that helps.
        tol: the solver's relative residual; "auto" is 1e-6.

    Attributes:
        settings_: the options with every choice filled in, which skip the tuning.

    Example:
        >>> crowd, spreads = np.random.default_rng(0).normal(size=(50, 1)), np.linspace(1, 3, 30)
        >>> model = mf.DistributionRidge().fit([spread * crowd for spread in spreads], spreads)
        >>> model.predict([1.5 * crowd, 2.5 * crowd]).round(1).tolist()
        [1.5, 2.5]
    """

    _kind, _record, _has_labels = "DistributionRidge", FittedRidge, False

    @explaining_exhaustion()
    def predict(self, populations: Any, context: Any = None, return_std: bool = False) -> Any:
        """Predict each population's targets. With `by`, they come as a Series or DataFrame.

        Returns:
            The predictions, and with `return_std` the standard deviation of a new target about each.
        """
        query, function = self._query(populations, context), self.fitted_.function
        if not return_std:
            results = [function(query.batches, self.memory)]
        elif (bars := self._bars()) is None:
            raise InputError("this model was saved without error bars; fit it again.")
        else:

            def with_bars(points: Tensor) -> tuple[Tensor, Tensor]:
                means, deviations = function.at(points), bars.at(Pairs.of(points))
                return means, bars.calibrated(deviations, points, means - function.intercept)

            blocks = map(with_bars, function.inputs(query.batches, self.memory))
            results = [joined(each) for each in zip(*blocks, strict=True)]
        is_flat = isinstance(function.intercept, float)
        answers = tuple(query.answer(each[:, 0] if is_flat else each) for each in results)
        return answers if return_std else answers[0]

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """R^2 of the predictions for the populations `X`."""
        return super().score(*self._labelled(X, y, sample_weight))

    def export(self, path: PathLike) -> None:
        """Write the model and its error bars as an ONNX graph, which runs without torch."""
        from mf_scale.model.graphs import export_sets  # It needs packages that are optional.

        export_sets(self._ready().function, self._bars(), None, path)

    def _bars(self) -> ErrorBars | None:
        function, bars = self.fitted_
        support = Pairs.of(function.points)
        return bars and bars.ready(
            function.spec.kernel, support, function.coefficients, self.memory
        )

    def _targets(
        self, y: Any, sample_weight: Any, count: int
    ) -> tuple[Targets, Callable[[KernelFunction, FittedTargets], FittedRidge]]:
        targets = Targets.of(y, sample_weight, count, "population")
        # A single column is predicted as a vector.
        targets = targets._replace(is_flat=targets.values.shape[1] == 1)
        return targets, lambda function, fit: FittedRidge(function, fit.bars)
