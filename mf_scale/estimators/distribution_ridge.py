"""The regression alone: from a population to a number."""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from sklearn.base import RegressorMixin

from mf_scale.config import Config
from mf_scale.data.arrays import Array, as_column, require_finite, require_squarable, to_numpy
from mf_scale.data.containers import require_same_order
from mf_scale.data.populations import as_populations
from mf_scale.data.store import Store
from mf_scale.estimators.base import KernelModel
from mf_scale.estimators.stages import completed, plan_fit, summaries_of, tune_once
from mf_scale.model.function import KernelFunction
from mf_scale.model.inputs import as_answer, as_batches
from mf_scale.model.spec import project
from mf_scale.parallel.job import Job
from mf_scale.parallel.ranks import alone, together
from mf_scale.ridge.pairs import Pairs
from mf_scale.ridge.plan import Size
from mf_scale.ridge.prepare import prepare
from mf_scale.runtime.shrinking import explaining_exhaustion
from mf_scale.storage import Tree
from mf_scale.storage.archive import digest
from mf_scale.storage.files import PathLike
from mf_scale.storage.records import stored
from mf_scale.tuning.result import tune_regression


@stored("function")
class FittedRidge(NamedTuple):
    function: KernelFunction

    def to(self, device: torch.device) -> "FittedRidge":
        return FittedRidge(self.function.to(device))


@dataclass(eq=False, repr=False)
class DistributionRidge(RegressorMixin, KernelModel):
    """Kernel ridge regression on mean embeddings.

    The options are those of `MFFQI`, except that `tol` is the solver's relative residual;
    "auto" is 1e-6.

    Attributes:
        settings_: the options with every choice filled in, which skip the tuning.
    """

    _kind, _record = "DistributionRidge", FittedRidge

    @explaining_exhaustion()
    def fit(
        self,
        populations: Any,
        y: Any,
        checkpoint: PathLike | None = None,
        *,
        distributed: bool = False,
    ) -> Self:
        """Learn the numbers `y`, one per population.

        Finished work goes to the folder `checkpoint`, from which the same call resumes. With
        `distributed` or a checkpoint, all ranks of a process group make the call and share the work.
        """
        with together() if distributed or checkpoint is not None else alone():
            config = Config.parse(self._options())
            require_same_order(populations, y)
            store = Store([("populations", as_populations("populations", populations))])
            column = as_column("y", y, len(store), "population")
            require_finite("y", column)
            require_squarable("y", column)
            with Job.open(partial(_fingerprint, store, column), checkpoint, self.progress) as job:
                self._fit(store, column, config, job)
        return self

    def _fit(self, store: Store, column: np.ndarray, config: Config, job: Job) -> None:
        plan = plan_fit(store, Size(len(store), width=1), config, job)
        numbers, budget = np.arange(len(store)), config.budget
        targets = torch.as_tensor(column, device=budget.device)

        own, sample = summaries_of(store, [numbers], plan)
        tuned = tune_once(partial(tune_regression, sample, targets), sample, numbers, plan)
        own = completed(store, own, tuned.spec.view, plan)
        with job.stage("solve"):
            points = project(tuned.spec, own, [numbers], budget, job.ranks)(numbers)
            pairs = Pairs(points, torch.zeros_like(targets, dtype=torch.int64))
            partition = plan.solver.partition(job.ranks, len(store))
            ridge = prepare(tuned.hyperparameters.regression(pairs, own), plan.solver, partition)
            function = KernelFunction.of(own, tuned.spec, ridge, ridge.fit(targets[partition.own]))

        data = {
            "populations": len(store),
            "agent_states": int(store.sizes.sum()),
            "columns": store.width,
            "embeddings_on_disk": own.is_on_disk,
        }
        self._keep(FittedRidge(function))
        self._describe(plan, own.embedder, tuned, ridge, {"data": data})

    def predict(self, populations: Any, context: Any = None) -> Array:
        """(m,) predictions."""
        function = self._ready().function
        batches = as_batches(populations, function, context, self.memory)
        return as_answer(function(batches, self.memory)[:, 0], batches)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """R^2 of the predictions for the populations `X`. Tensors may be on any device."""
        from sklearn.metrics import r2_score  # Slow to load.

        weights = None if sample_weight is None else to_numpy(sample_weight)
        return r2_score(to_numpy(y), to_numpy(self.predict(X)), sample_weight=weights)


def _fingerprint(store: Store, y: np.ndarray) -> Tree:
    return {"the data's targets": digest({"y": y}), "the data's populations": store.fingerprint()}
