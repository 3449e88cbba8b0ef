"""What the estimators share that learn from labelled populations."""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from sklearn.utils import Tags
from torch import Tensor

from mf_scale.config import DEFAULTS, Config
from mf_scale.data.containers import require_same_order
from mf_scale.data.populations import Populations, as_populations
from mf_scale.data.store import Store
from mf_scale.data.targets import Targets
from mf_scale.embedding.agent_sample import AgentSample
from mf_scale.embedding.maps.exact import MOST_POPULATIONS
from mf_scale.embedding.views.moments import MomentsView
from mf_scale.embedding.views.raw import RawView
from mf_scale.errors import InputError
from mf_scale.estimators.base import KernelModel, for_populations
from mf_scale.estimators.stages import completed, plan_fit, summaries_of, tune_once
from mf_scale.model.function import KernelFunction
from mf_scale.model.inputs import as_answer, as_batches
from mf_scale.model.spec import project
from mf_scale.parallel.distributed import together
from mf_scale.parallel.job import Job
from mf_scale.parallel.ranks import alone
from mf_scale.ridge.fit import Fit, fit_targets
from mf_scale.ridge.pairs import Pairs
from mf_scale.ridge.plan import Size
from mf_scale.runtime.options import is_auto
from mf_scale.runtime.shrinking import explaining_exhaustion
from mf_scale.storage import Tree
from mf_scale.storage.files import PathLike
from mf_scale.tuning.result import tune_regression
from mf_scale.tuning.specimens import find_set_specimens

# Random features approximate a kernel on more columns poorly, so small data gets the kernel itself.
_WIDE, _MOST_AGENTS, _MOST_WORK = 16, 2**15, 2**35
_SHAPING = "features", "inner", "view", "outer", "rank"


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
        columns. Finished work goes to the folder `checkpoint`, from which the same call resumes. With
        `distributed` or a checkpoint, all ranks of a process group make the call and share the work.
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
                self._fit(store, targets, finish, _suited(config, store), job)
        return self

    def __sklearn_tags__(self) -> Tags:
        return for_populations(super().__sklearn_tags__())

    def _targets(
        self, y: Any, sample_weight: Any, count: int
    ) -> tuple[Targets, Callable[[KernelFunction, Fit], Any]]:
        """What to regress on, and a function that makes the model's record from the result."""
        raise NotImplementedError

    def _fit(self, store: Store, targets: Targets, finish: Any, config: Config, job: Job) -> None:
        numbers, budget, count = targets.rows, config.budget, targets.values.shape[1]
        plan = plan_fit(store, Size(len(numbers), width=1, targets=count), config, job)
        own, sample = summaries_of(store, [numbers], plan)
        specimens = find_set_specimens(sample, numbers, config.seed)
        tuned = tune_once(
            partial(tune_regression, sample, targets, specimens), sample, numbers, plan
        )
        own = completed(store, own, tuned.spec.view, plan)
        points = project(tuned.spec, own, [numbers], budget, job.ranks)(numbers)
        values, weights = targets.on(budget.device)
        regression = replace(
            tuned.hyperparameters.regression(Pairs.of(points), own), weights=weights
        )
        ridge, fit = fit_targets(regression, values, plan.solver, job, plan.checkpoint, specimens)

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
        self._describe(plan, own.embedder, tuned, ridge, {"data": data}, more=chosen)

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


def _suited(config: Config, store: Store) -> Config:
    """With the exact inner kernel, if the data is small and wide and the options leave that open."""
    agents, given = int(store.sizes.sum()), DEFAULTS | config.given
    is_small = len(store) <= MOST_POPULATIONS and agents <= _MOST_AGENTS
    is_open = not config.variant.is_literal and all(is_auto(given[name]) for name in _SHAPING)
    if not (is_open and is_small and _WIDE < store.width <= _MOST_WORK / agents**2):
        return config
    pilot = AgentSample.draw(store, np.arange(len(store)), config.seed)
    inner = {"name": "rbf", "lengthscale": pilot.lengthscales(config.seed, pilot.wide_scales()) / 2}
    exact = Config.parse(config.given | {"features": "exact", "inner": inner})
    model = replace(config.model, views=(MomentsView, RawView), rank=None)
    return replace(config, embedding=exact.embedding, model=model)


def _fingerprint(store: Store, targets: Targets) -> Tree:
    return targets.fingerprint() | {"the data's populations": store.fingerprint()}
