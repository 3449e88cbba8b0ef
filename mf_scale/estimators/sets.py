"""What the estimators share that learn from labelled populations."""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from sklearn.utils import Tags
from torch import Tensor

from mf_scale.config import Config
from mf_scale.data.containers import require_same_order
from mf_scale.data.populations import Populations, as_populations
from mf_scale.data.store import Store
from mf_scale.data.targets import Targets
from mf_scale.errors import InputError
from mf_scale.estimators.base import KernelModel, for_populations
from mf_scale.estimators.stages import completed, plan_fit, summaries_of, tune_once
from mf_scale.model.function import KernelFunction
from mf_scale.model.inputs import as_answer, as_batches
from mf_scale.model.spec import project
from mf_scale.parallel.distributed import together
from mf_scale.parallel.job import Job
from mf_scale.parallel.ranks import alone
from mf_scale.ridge.fit import FittedTargets, fit_targets
from mf_scale.ridge.footprint import Size
from mf_scale.ridge.pairs import Pairs
from mf_scale.runtime.shrinking import explaining_exhaustion
from mf_scale.storage import Tree
from mf_scale.storage.files import PathLike
from mf_scale.tuning.sets import tune_regression
from mf_scale.tuning.specimens import find_set_specimens


class Query(NamedTuple):
    """`names` is a pandas index of the sets, if they were read from a long table."""

    batches: list[Populations]
    names: Any = None

    def answer(self, values: Tensor | np.ndarray, columns: Any = None) -> Any:
        found = as_answer(values, self.batches) if isinstance(values, Tensor) else values
        if self.names is None:
            return found
        import pandas as pd

        return (
            pd.Series(found, self.names)
            if found.ndim == 1
            else pd.DataFrame(found, self.names, columns)
        )


@dataclass(eq=False, repr=False, kw_only=True)
class SetModel(KernelModel):
    """A regression of some targets on mean embeddings."""

    _has_labels: ClassVar[bool]

    by: str | None = None
    use_size: bool | str = "auto"

    @explaining_exhaustion()
    def fit(
        self,
        populations: Any,
        y: Any,
        checkpoint: PathLike | None = None,
        *,
        sample_weight: Any = None,
        distributed: bool = False,
    ) -> Self:
        """Learn `y`, which has one entry per population. Weight 2 counts as two populations.

        With the option `by`, `populations` is a long table, and `y` and `sample_weight` may name its
        columns. `checkpoint` and `distributed` are as for `KernelRidge.fit`.

        Returns:
            This model.
        """
        with together() if distributed or checkpoint is not None else alone():
            config = Config.parse(self._options())
            populations, y, sample_weight = self._labelled(populations, y, sample_weight)
            given = as_populations("populations", populations)
            store = Store([("populations", given)])
            _require_folder(checkpoint, store)
            targets, finish = self._targets(y, sample_weight, len(store))
            if not config.keeps_outliers:
                targets.screen(given.locate or "population {}".format, self._has_labels)
            with Job.open(partial(_fingerprint, store, targets), checkpoint, self.progress) as job:
                self._fit(store, targets, finish, config, job)
        return self

    def __sklearn_tags__(self) -> Tags:
        return for_populations(super().__sklearn_tags__())

    def _targets(
        self, y: Any, sample_weight: Any, count: int
    ) -> tuple[Targets, Callable[[KernelFunction, FittedTargets], Any]]:
        """What to regress on, and a function that makes the model's record from the result."""
        raise NotImplementedError

    def _fit(self, store: Store, targets: Targets, finish: Any, config: Config, job: Job) -> None:
        numbers, budget, count = targets.rows, config.budget, targets.values.shape[1]
        plan = plan_fit(config, store, Size(len(numbers), targets=count), job, targets)
        own, sample = summaries_of(store, [numbers], targets.values, plan)
        specimens = find_set_specimens(sample, numbers, config.seed)
        options, solver = plan.route.model, plan.route.solver
        tune = partial(tune_regression, sample, targets, specimens, options, budget, config.seed)
        tuned = tune_once(tune, sample, numbers, plan)
        own = completed(store, own, tuned.spec.view, plan)
        points = project(tuned.spec, own, [numbers], budget, job.ranks)(numbers)
        values, weights = targets.on(budget.device)
        regression = replace(
            tuned.hyperparameters.regression(Pairs.of(points), own), weights=weights
        )
        ridge, fit = fit_targets(
            regression,
            values.clone(),
            solver,
            job,
            plan.checkpoint,
            specimens,
            not self._has_labels,
        )

        intercept = float(fit.intercepts[0]) if targets.is_flat else fit.intercepts
        function = KernelFunction.of(own, tuned.spec, ridge, fit.coefficients, intercept)
        data = {
            "populations": len(numbers),
            "agent_states": int(store.sizes[numbers].sum()),
            "columns": store.width,
            "embeddings_on_disk": own.is_on_disk,
        }
        self._keep(finish(function, fit))
        chosen = {"use_size": tuned.spec.view.uses_size}
        self._describe(plan, own, tuned, ridge, chosen, {"data": data})

    def _labelled(self, given: Any, y: Any, weights: Any) -> tuple[Any, Any, Any]:
        """The populations, with one entry of `y` and `weights` for each."""
        if self.by is not None:
            from mf_scale.tables.sets import read_sets  # pyarrow and pandas load only for tables.

            return read_sets(given, self.by, y, weights, self._has_labels, self.memory)
        if isinstance(y, str):
            raise InputError(
                f"y is {y!r}; to read a long table, name the column of its sets in by=."
            )
        require_same_order(given, y)
        return given, y, weights

    def _query(self, given: Any, context: Any) -> Query:
        function = self._ready().function
        if self.by is not None and function.schema is not None and context is None:
            from mf_scale.tables.context import is_table
            from mf_scale.tables.queries import read_query
            from mf_scale.tables.sets import set_names

            if is_table(given):
                populations, scan = read_query(given, None, function.schema, self.memory, None)
                return Query([populations], set_names(scan, given))
        return Query(as_batches(given, function, context, self.memory))


def _require_folder(checkpoint: Any, store: Store) -> None:
    """In scikit-learn, the third argument of `fit` is the weights."""
    columns = store.schema.layout.state if store.schema else ()
    if not isinstance(checkpoint, str | os.PathLike | None) or checkpoint in columns:
        raise InputError(
            "the third argument of fit is checkpoint, the path of a folder; give weights by name, "
            "as in fit(populations, y, sample_weight=w)."
        )


def _fingerprint(store: Store, targets: Targets) -> Tree:
    return targets.fingerprint() | {"the data's populations": store.fingerprint()}
