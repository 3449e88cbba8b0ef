"""What the estimators share: scikit-learn's conventions, saving and loading."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from sklearn import exceptions
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.utils import Tags

from mf_scale.backends.sums.choose import name_sums
from mf_scale.config import DEFAULTS
from mf_scale.data.arrays import to_numpy
from mf_scale.embedding.maps import features_option
from mf_scale.embedding.summaries import Summaries
from mf_scale.errors import InputError, warn
from mf_scale.estimators.saved_options import options_from_tree, options_to_tree
from mf_scale.estimators.stages import FitPlan
from mf_scale.estimators.summary import Summary
from mf_scale.model.spec import ModelSpec
from mf_scale.parallel.job import Job
from mf_scale.ridge.pairs import PairKernel
from mf_scale.ridge.prepare import PreparedRidge
from mf_scale.runtime.devices import is_named_by, resolve_device
from mf_scale.runtime.shrinking import explaining_exhaustion
from mf_scale.storage import Tree
from mf_scale.storage.archive import write_archive
from mf_scale.storage.files import PathLike, require_writable
from mf_scale.storage.records import from_tree, to_tree
from mf_scale.tuning.result import Tuned


class NotFittedError(InputError, exceptions.NotFittedError):
    """A model was used before `fit`."""


class Estimator(BaseEstimator):
    """An estimator that `mf.load` can bring back.

    `fitted_` holds what it has learned, as a stored record of the class `_record`. It is internal.
    """

    _kind: ClassVar[str]
    _record: ClassVar[type]
    fitted_: Any

    @explaining_exhaustion()
    def save(self, path: PathLike) -> None:
        """Write the fitted model to `path`. If that fails, an older file there stays whole."""
        self._require_fitted()
        require_writable(path)
        options = options_to_tree(self._options())
        write_archive(path, self._kind, {"options": options, "fitted": self._fitted_tree()})

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "fitted_")

    def _options(self) -> dict[str, Any]:
        """All of them, also those that a subclass fixes and so leaves out of `get_params`."""
        fixed = {name: value for name, value in vars(self).items() if name in DEFAULTS}
        return dict(sorted((fixed | self.get_params(deep=False)).items()))

    def _require_fitted(self) -> None:
        if not self.__sklearn_is_fitted__():
            raise NotFittedError(
                f"this {self._kind} is not fitted yet; call fit() or mf.load() first."
            )

    def _keep(self, fitted: Any) -> None:
        self.fitted_ = fitted

    def _fitted_tree(self) -> Tree:
        return to_tree(self.fitted_)

    def _restore(self, tree: Tree) -> None:
        self._keep(from_tree(self._record, tree))


class Regressor(RegressorMixin):
    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """R^2 of the predictions for `X`. Tensors may be on any device."""
        from sklearn.metrics import r2_score  # Slow to load.

        weights = None if sample_weight is None else to_numpy(sample_weight)
        return r2_score(to_numpy(y), to_numpy(self.predict(X)), sample_weight=weights)


def for_populations(tags: Tags) -> Tags:
    """Says that an estimator takes (populations, agents, columns), and not a matrix."""
    tags.input_tags.two_d_array, tags.input_tags.three_d_array = False, True
    return tags


class ReportingModel(Estimator):
    """An estimator that reports how its fit went."""

    settings_: dict[str, Any]

    def summary(self) -> Summary:
        """Describe the data, the choices and their reasons, convergence, times and warnings.

        Returns:
            A JSON-ready dict that prints as a short report.
        """
        self._require_fitted()
        return Summary(deepcopy(self._summary))

    def _report(self, sections: Tree, job: Job, warnings: Sequence[Warning]) -> None:
        """Keep the summary, and then warn. Call it last: a warning may be raised as an error."""
        self._summary = sections | job.report() | {"warnings": list(map(str, warnings))}
        for warning in warnings if job.ranks.is_leader else ():
            warn(str(warning), type(warning))

    def _fitted_tree(self) -> Tree:
        described = {"settings": options_to_tree(self.settings_), "summary": self._summary}
        return super()._fitted_tree() | described

    def _restore(self, tree: Tree) -> None:
        self.settings_ = options_from_tree(tree["settings"]) | {"device": "auto"}
        self._summary = tree["summary"]
        self._keep(self._saved_record(tree))

    def _saved_record(self, tree: Tree) -> Any:
        return from_tree(self._record, tree)


class RidgeModel(ReportingModel):
    """An estimator that solves a kernel ridge regression.

    Its record has a `function`, and can be moved to a device.
    """

    device: str | torch.device

    def _ready(self) -> Any:
        """`fitted_`, moved to `device` if it is elsewhere, as after loading."""
        self._require_fitted()
        if not is_named_by(self.device, self.fitted_.function.coefficients.device):
            self._keep(self.fitted_.to(resolve_device(self.device)))
        return self.fitted_

    def _saved_record(self, tree: Tree) -> Any:
        # The uncertainty needs the kernel, which the file holds only once.
        return from_tree(self._record, tree, kernel=self._saved_kernel(tree["function"]))

    def _saved_kernel(self, function: Tree) -> PairKernel:
        raise NotImplementedError


@dataclass(eq=False, repr=False, kw_only=True)
class KernelModel(RidgeModel):
    """An estimator that fits a `KernelFunction`. `MFFQI` documents these options."""

    variant: str = "default"
    features: int | str = "auto"
    inner: Any = "auto"
    view: str = "auto"
    outer: Any = "auto"
    rank: int | str | None = "auto"
    ridge: float | str = "auto"
    outliers: str = "refuse"
    tol: float | str = "auto"
    solver: str = "auto"
    centers: int | str = "auto"
    backend: str = "auto"
    device: str | torch.device = "auto"
    dtype: Any = "auto"
    memory: float | str = "auto"
    seed: int = 0
    progress: bool = False

    def _describe(
        self,
        plan: FitPlan,
        summaries: Summaries,
        tuned: Tuned,
        ridge: PreparedRidge,
        own_choices: Tree,
        sections: Tree,
        warnings: Sequence[Warning] = (),
    ) -> None:
        """Set `settings_`, and `_report` the fit.

        The last three arguments are what only the subclass knows. One section is "data".
        """
        config, why, view = plan.config, {"pass": plan.route.why_pass} | tuned.why, tuned.spec.view
        if focus := (embedder := summaries.embedder).kernel.focus:
            names = ", ".join(summaries.column_names()[0][k] for k in focus)
            why["inner"] = f"half of it sees only {names}"
        chosen = {
            "variant": config.variant.name,
            "features": features_option(embedder),
            "inner": embedder.kernel.to_tree(),
            "view": view.option,
            "outer": tuned.spec.outer.to_tree(),
            "rank": view.rank,
            "ridge": tuned.ridge,
            "seed": embedder.seed,
        } | own_choices
        self.settings_ = options_from_tree(options_to_tree(config.given | chosen))
        engine = {"embedding": name_sums(config.budget.device, embedder.dtype), **ridge.report()}
        first = {"data": sections["data"], "model": chosen, "why": why, "engine": engine}
        self._report(first | sections, plan.job, [*ridge.warnings(), *warnings])

    def _saved_kernel(self, function: Tree) -> PairKernel:
        return from_tree(ModelSpec, function["spec"]).kernel


def restore_model(kind: type[Estimator], tree: Tree) -> Estimator:
    # The file may be opened where the device of the fit does not exist.
    model = kind(**options_from_tree(tree["options"]) | {"device": "auto"})
    model._restore(tree["fitted"])
    return model
