"""From a population to a class."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from sklearn.base import ClassifierMixin
from torch import Tensor

from mf_scale.data.arrays import to_numpy
from mf_scale.data.labels import Labels, as_labels, encode, warn_of_spellings
from mf_scale.data.targets import Targets
from mf_scale.errors import InputError
from mf_scale.estimators.sets import Query, SetModel
from mf_scale.model.function import KernelFunction
from mf_scale.ridge.error_bars import DeferredBars
from mf_scale.ridge.fit import FittedTargets
from mf_scale.ridge.pairs import Pairs
from mf_scale.ridge.probabilities import platt_scaling
from mf_scale.runtime.options import is_word, positive_number
from mf_scale.runtime.shrinking import explaining_exhaustion
from mf_scale.storage.files import PathLike
from mf_scale.storage.records import stored

_MOST_CLASSES = 256


@stored()
class FittedClassifier(NamedTuple):
    """`function` gives each class's logit."""

    function: KernelFunction
    classes: Labels

    def to(self, device: torch.device) -> "FittedClassifier":
        return self._replace(function=self.function.to(device))


@dataclass(eq=False, repr=False, kw_only=True)
class DistributionClassifier(ClassifierMixin, SetModel):
    """Classifies populations, by kernel ridge regression on each class's 0/1 indicator.

    The probabilities are calibrated on leave-one-out predictions. Other options are `DistributionRidge`'s.

    Args:
        class_weight: "balanced", or a mapping from labels to factors on their probabilities.

    Attributes:
        classes_: the sorted labels.
        settings_: the options with every choice filled in, which skip the tuning.

    Example:
        >>> crowds = np.random.default_rng(0).normal(size=(40, 50, 1))
        >>> model = mf.DistributionClassifier().fit([*crowds, *3 * crowds], ["calm"] * 40 + ["wild"] * 40)
        >>> model.predict(crowds[:1]).tolist(), model.predict_proba(3 * crowds[:1]).round()
        (['calm'], array([[0., 1.]]))
    """

    _kind, _record, _has_labels = "DistributionClassifier", FittedClassifier, True

    class_weight: Mapping[Any, float] | str | None = None

    @explaining_exhaustion()
    def predict_proba(self, populations: Any, context: Any = None) -> Any:
        """Estimate each class's probability.

        Returns:
            A row for each population, in the order of `classes_`. With `by`, it is a DataFrame.
        """
        query = self._query(populations, context)
        return query.answer(self._logits(query).softmax(1), self.classes_)

    @explaining_exhaustion()
    def predict(self, populations: Any, context: Any = None) -> Any:
        """Classify populations.

        Returns:
            Each one's likeliest label. With `by`, they come as a Series.
        """
        query = self._query(populations, context)
        return query.answer(self.classes_[to_numpy(self._logits(query).argmax(1))])

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The share of the populations `X` that get their right label."""
        X, y, weights = self._labelled(X, y, sample_weight)
        if self.by is not None and self._ready().classes.dtype.kind == "U":
            y = to_numpy(y).astype(str)  # A file with only the labels 10 and 11 gives numbers.
        return super().score(X, to_numpy(y), None if weights is None else to_numpy(weights))

    def export(self, path: PathLike) -> None:
        """Write the model as an ONNX graph of the classes' probabilities, which runs without torch."""
        from mf_scale.model.graphs import export_sets  # It needs packages that are optional.

        export_sets(self._ready().function, None, self.classes_.tolist(), path)

    def _logits(self, query: Query) -> Tensor:
        return self.fitted_.function(query.batches, self.memory)

    def _keep(self, fitted: FittedClassifier) -> None:
        self.fitted_, self.classes_ = fitted, fitted.classes

    def _targets(
        self, y: Any, sample_weight: Any, count: int
    ) -> tuple[Targets, Callable[[KernelFunction, FittedTargets], FittedClassifier]]:
        classes, codes = encode("y", as_labels("y", y))
        is_continuous = classes.dtype.kind == "f" and (classes % 1).any()
        if is_continuous or not 2 <= len(classes) <= _MOST_CLASSES:
            raise InputError(
                f"y has {len(classes):,} distinct values; give from 2 to {_MOST_CLASSES} classes, as "
                "text or whole numbers. To predict a quantity, use DistributionRidge."
            )
        warn_of_spellings("y", classes)
        targets = Targets.of(np.eye(len(classes))[codes], sample_weight, count, "population")
        weights = np.ones(len(targets.rows)) if targets.weights is None else targets.weights
        factors = self._class_factors(classes, weights @ targets.values)
        return targets, partial(self._calibrated, classes, factors, targets)

    def _class_factors(self, classes: np.ndarray, totals: np.ndarray) -> np.ndarray:
        given = {} if self.class_weight is None else self.class_weight
        if is_word(given, "balanced"):
            return 1 / np.where(totals > 0, totals, totals.sum())
        if not isinstance(given, Mapping) or not given.keys() <= set(classes.tolist()):
            raise InputError(
                f"class_weight is {given!r}; give 'balanced', or a dict whose keys are among "
                f"{classes.tolist()}."
            )
        named = ((f"class_weight[{each!r}]", given.get(each, 1)) for each in classes.tolist())
        return np.array([positive_number(*each) for each in named])

    def _calibrated(
        self,
        classes: np.ndarray,
        factors: np.ndarray,
        targets: Targets,
        function: KernelFunction,
        fit: FittedTargets,
    ) -> FittedClassifier:
        left_out = fit.left_out
        if isinstance(fit.bars, DeferredBars):
            support = function.spec.kernel, Pairs.of(function.points)
            _, left_out = fit.bars.compute(*support, fit.coefficients, self.memory)
        assert left_out is not None
        rows, errors = map(to_numpy, left_out)
        weights = np.ones(len(targets.rows)) if targets.weights is None else targets.weights
        priors, indicators = weights @ targets.values / len(weights), targets.values[rows]
        slope, offsets = platt_scaling(
            indicators - errors, indicators.argmax(1), weights[rows], priors.clip(1e-9)
        )
        # By Bayes' rule, a class's weight only moves its prior.
        offsets = offsets + np.log(factors)
        intercept = slope * fit.intercepts + fit.intercepts.new_tensor(offsets)
        logits = replace(function, coefficients=slope * fit.coefficients, intercept=intercept)
        return FittedClassifier(logits, classes)
