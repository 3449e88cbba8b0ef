"""The regression alone: from a population to a number."""

from typing import Any, Self

import numpy as np
import torch
from sklearn.base import RegressorMixin

from mf_scale.data.arrays import Array, as_column, require_finite, require_squarable
from mf_scale.data.populations import as_populations
from mf_scale.data.store import Store
from mf_scale.embedding.options import EmbeddingOptions
from mf_scale.embedding.summaries import Summaries
from mf_scale.estimators.base import KernelModel, choices
from mf_scale.model.function import KernelFunction
from mf_scale.model.inputs import as_answer, as_batches
from mf_scale.ridge.pairs import Pairs
from mf_scale.ridge.plan import Size, SolverPlan
from mf_scale.ridge.prepare import Regression
from mf_scale.runtime.options import is_auto, positive_number
from mf_scale.runtime.progress import Progress
from mf_scale.runtime.shrinking import explaining_exhaustion
from mf_scale.tuning.options import ModelOptions
from mf_scale.tuning.reasons import reasons
from mf_scale.tuning.tuner import ROUNDS, Tuner


class DistributionRidge(RegressorMixin, KernelModel):
    """Kernel ridge regression on mean embeddings.

    The options are those of `MFFQI`, except that `tol` is the solver's relative residual;
    "auto" is 1e-6.

    Attributes:
        settings_: the options with every choice filled in, which skip the tuning.
    """

    _kind = "DistributionRidge"

    def __init__(
        self,
        *,
        variant: str = "default",
        features: int | str = "auto",
        inner: Any = "auto",
        view: str = "auto",
        outer: Any = "auto",
        rank: int | str | None = "auto",
        ridge: float | str = "auto",
        tol: float | str = "auto",
        solver: str = "auto",
        centers: int | str = "auto",
        backend: str = "auto",
        device: str | torch.device = "auto",
        dtype: Any = "auto",
        memory: float | str = "auto",
        seed: int = 0,
        progress: bool = False,
    ) -> None:
        self.variant = variant
        self.features = features
        self.inner = inner
        self.view = view
        self.outer = outer
        self.rank = rank
        self.ridge = ridge
        self.tol = tol
        self.solver = solver
        self.centers = centers
        self.backend = backend
        self.device = device
        self.dtype = dtype
        self.memory = memory
        self.seed = seed
        self.progress = progress

    @explaining_exhaustion()
    def fit(self, populations: Any, y: Any) -> Self:
        """Learn the numbers `y`, one per population."""
        given = self.get_params(deep=False)
        embedding, options = EmbeddingOptions.parse(**given), ModelOptions.parse(**given)
        budget = embedding.budget
        tolerance = 1e-6 if is_auto(self.tol) else positive_number("tol", self.tol)
        store = Store([("populations", as_populations("populations", populations))])
        embedding = embedding.on(store)
        column = as_column("y", y, len(store), "population")
        require_finite("y", column)
        require_squarable("y", column)
        width = options.widest(len(store), embedding.features, store.width) + store.context.shape[1]
        size = Size(len(store), width, features=embedding.features)
        engine = SolverPlan.plan(embedding, size, **given)
        engine, scratch = engine.holding(embedding.result_bytes(store), size)

        progress, numbers = Progress(self.progress), np.arange(len(store))
        vectors = Summaries.compute(store, numbers, embedding, progress, scratch)
        targets = torch.as_tensor(column, device=budget.device)
        one_class = torch.zeros_like(targets, dtype=torch.int64)
        with progress.stage("tune"):
            tuner = Tuner(options, vectors, numbers, one_class, engine)
            for _ in range(ROUNDS * tuner.has_choices):
                tuner.improve(targets[tuner.rows])
            space, ridge = setting = tuner.setting
        with progress.stage("solve"):
            pairs = Pairs(space.read(vectors, numbers, budget), one_class)
            regression = Regression(space, ridge, pairs, engine, tolerance)
            function = KernelFunction.of(vectors, regression, regression.fit(targets))

        data = {
            "populations": len(store),
            "agent_states": int(store.sizes.sum()),
            "columns": store.width,
            "embeddings_on_disk": vectors.is_on_disk,
        }
        sections = {"data": data, "why": reasons(tuner), "seconds": progress.seconds}
        self._finish(function, regression, choices(vectors.embedder, setting), sections)
        return self

    def predict(self, populations: Any, context: Any = None) -> Array:
        """(m,) predictions."""
        self._require_fitted()
        batches = as_batches(populations, self._function.schema, context, self.memory)
        return as_answer(self._function(batches, self.memory)[:, 0], batches)
