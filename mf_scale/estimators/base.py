"""What the estimators share: scikit-learn's conventions, and saving."""

from collections.abc import Sequence
from copy import deepcopy
from typing import Any, Self

import numpy as np
import torch
from sklearn import exceptions
from sklearn.base import BaseEstimator

from mf_scale.backends.sums.choose import name_sums
from mf_scale.data.arrays import as_numbers, to_numpy
from mf_scale.embedding.options import (
    Embedder,
    features_option,
    parse_inner,
)
from mf_scale.errors import ConvergenceWarning, InputError, warn
from mf_scale.estimators.summary import Summary
from mf_scale.model.function import KernelFunction
from mf_scale.ridge.prepare import Hyperparameters, Regression, parse_outer
from mf_scale.runtime.devices import dtype_name
from mf_scale.storage.archive import Tree, write_archive
from mf_scale.storage.files import PathLike


class NotFittedError(InputError, exceptions.NotFittedError):
    """A model was used before `fit`."""


class Estimator(BaseEstimator):
    """An estimator that `mf.load` can bring back."""

    _kind: str

    def save(self, path: PathLike) -> None:
        """Write the fitted model to `path`. If that fails, an older file there stays whole."""
        self._require_fitted()
        options = options_to_tree(self.get_params(deep=False))
        write_archive(path, self._kind, {"options": options, "fitted": self._fitted_to_tree()})

    def __sklearn_is_fitted__(self) -> bool:
        return any(name.endswith("_") and not name.startswith("_") for name in vars(self))

    def _require_fitted(self) -> None:
        if not self.__sklearn_is_fitted__():
            raise NotFittedError(
                f"this {self._kind} is not fitted yet; call fit() or mf.load() first."
            )

    def _fitted_to_tree(self) -> Tree:
        raise NotImplementedError

    def _restore(self, fitted: Tree) -> None:
        raise NotImplementedError

    @classmethod
    def _from_tree(cls, tree: Tree) -> Self:
        # The file may be opened where the device of the fit does not exist.
        model = cls(**_options_from_tree(tree["options"]) | {"device": "auto"})
        model._restore(tree["fitted"])
        return model


class KernelModel(Estimator):
    """An estimator whose result is a `KernelFunction` of populations."""

    settings_: dict[str, Any]

    def summary(self) -> Summary:
        """The data, the choices, the path that ran, convergence, times and warnings."""
        self._require_fitted()
        return Summary(deepcopy(self._summary))

    def _finish(
        self,
        function: KernelFunction,
        regression: Regression,
        chosen: Tree,
        sections: Tree,
        problems: Sequence[Warning] = (),
        warns: bool = True,
    ) -> None:
        """Keep the result and then warn, so that a warning turned into an error loses nothing."""
        embedding = name_sums(function.coefficients.device, function.agent_map.dtype)
        problems = [*map(ConvergenceWarning, regression.problems()), *problems]
        self._function = function
        self.settings_ = _options_from_tree(options_to_tree(self.get_params(deep=False) | chosen))
        self._summary = {
            "data": sections.pop("data"),
            "model": chosen,
            "why": sections.pop("why"),
            "engine": {"embedding": embedding} | regression.report(),
            **sections,
            "warnings": [str(problem) for problem in problems],
        }
        for problem in problems if warns else ():
            warn(str(problem), type(problem))

    def _fitted_to_tree(self) -> Tree:
        return {
            "function": self._function.to_tree(),
            "settings": options_to_tree(self.settings_),
            "summary": self._summary,
        }

    def _restore(self, fitted: Tree) -> None:
        self._function = KernelFunction.from_tree(fitted["function"])
        self.settings_ = _options_from_tree(fitted["settings"]) | {"device": "auto"}
        self._summary = fitted["summary"]


def choices(embedder: Embedder, setting: Hyperparameters) -> Tree:
    """The options that repeat a fit without tuning."""
    space, ridge = setting
    gates = space.projection.gates
    return {
        "variant": space.variant,
        "features": features_option(embedder),
        "inner": embedder.kernel.to_dict(),
        "view": space.projection.view,
        "outer": space.outer.to_dict(),
        "rank": space.projection.rank if gates is None else gates.shape[1],
        "ridge": ridge,
        "seed": embedder.seed,
    }


def options_to_tree(options: dict[str, Any]) -> Tree:
    return {name: _plain(name, value, options) for name, value in options.items()}


def _plain(name: str, value: Any, options: dict[str, Any]) -> Any:
    """An option as JSON or a tensor, with the same meaning."""
    if value is None or isinstance(value, str):
        return value
    if name == "inner":
        return parse_inner(value, options["features"], options.get("variant")).to_dict()
    if name == "outer":
        return parse_outer(value, options["variant"]).to_dict()
    if name == "dtype":
        return dtype_name(value)
    if name == "device":
        return str(torch.device(value))
    if name == "q_bounds":
        return [None if end is None or np.isinf(end) else float(end) for end in value]
    array = to_numpy(as_numbers(name, value))
    return array.item() if array.ndim == 0 else torch.from_numpy(array.astype(np.float64))


def _options_from_tree(tree: Tree) -> dict[str, Any]:
    options = {k: v.numpy() if isinstance(v, torch.Tensor) else v for k, v in tree.items()}
    if isinstance(options.get("q_bounds"), list):
        options["q_bounds"] = tuple(options["q_bounds"])
    return options
