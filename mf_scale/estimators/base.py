"""What the estimators share: scikit-learn's conventions, saving and loading."""

from copy import deepcopy
from typing import Any, ClassVar

from sklearn import exceptions
from sklearn.base import BaseEstimator

from mf_scale.config import options_from_tree, options_to_tree
from mf_scale.errors import InputError, warn
from mf_scale.estimators.summary import Outcome, Summary
from mf_scale.model.spec import ModelSpec
from mf_scale.storage import Tree
from mf_scale.storage.archive import write_archive
from mf_scale.storage.files import PathLike
from mf_scale.storage.records import from_tree, to_tree


class NotFittedError(InputError, exceptions.NotFittedError):
    """A model was used before `fit`."""


class Estimator(BaseEstimator):
    """An estimator that `mf.load` can bring back.

    `fitted_` holds what it has learned, as a stored record of the class `_record`. It is internal.
    """

    _kind: ClassVar[str]
    _record: ClassVar[type]
    fitted_: Any

    def save(self, path: PathLike) -> None:
        """Write the fitted model to `path`. If that fails, an older file there stays whole."""
        self._require_fitted()
        options = options_to_tree(self.get_params(deep=False))
        write_archive(path, self._kind, {"options": options, "fitted": self._fitted_tree()})

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "fitted_")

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


class KernelModel(Estimator):
    """An estimator that fits a `KernelFunction`, and can say how the fit went."""

    settings_: dict[str, Any]

    def summary(self) -> Summary:
        """The data, the choices, the path that ran, convergence, times and warnings."""
        self._require_fitted()
        return Summary(deepcopy(self._summary))

    def _finish(self, fitted: Any, outcome: Outcome) -> None:
        """Keep the result and only then warn, so a warning that is turned into an error loses nothing."""
        self._keep(fitted)
        self.settings_, self._summary = outcome.settings, outcome.summary
        for warning in outcome.warnings:
            warn(str(warning), type(warning))

    def _fitted_tree(self) -> Tree:
        described = {"settings": options_to_tree(self.settings_), "summary": self._summary}
        return super()._fitted_tree() | described

    def _restore(self, tree: Tree) -> None:
        # The uncertainty needs the kernel, which the file holds only once.
        kernel = from_tree(ModelSpec, tree["function"]["space"]).kernel
        self._keep(from_tree(self._record, tree, kernel=kernel))
        self.settings_ = options_from_tree(tree["settings"]) | {"device": "auto"}
        self._summary = tree["summary"]


def restore_model(kind: type[Estimator], tree: Tree) -> Estimator:
    # The file may be opened where the device of the fit does not exist.
    model = kind(**options_from_tree(tree["options"]) | {"device": "auto"})
    model._restore(tree["fitted"])
    return model
