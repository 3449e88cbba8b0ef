"""The embedding alone, as a scikit-learn transformer."""

from typing import Any, Self

import numpy as np
import torch
from sklearn.base import TransformerMixin

from mf_scale.data.arrays import Array
from mf_scale.data.populations import as_populations
from mf_scale.data.schema import Schema, schema_from_tree, schema_to_tree
from mf_scale.data.store import Store
from mf_scale.embedding.averages import averages
from mf_scale.embedding.options import (
    Embedder,
    EmbeddingOptions,
    embedder_from_tree,
)
from mf_scale.embedding.pilot import Pilot
from mf_scale.estimators.base import Estimator
from mf_scale.model.inputs import as_answer, as_batches
from mf_scale.runtime.devices import resolve_device
from mf_scale.runtime.memory import Budget
from mf_scale.storage.archive import Tree


class MeanEmbedding(TransformerMixin, Estimator, auto_wrap_output_keys=None):  # type: ignore[call-arg]
    """Turns each population into the mean of its agents' random Fourier features.

    The inner product of two results approximates the mean of the inner kernel over all pairs of
    agents. The options are those of `MFFQI`.

    Attributes:
        inner_: the inner kernel as a dict, with its lengthscales in the data's units.
    """

    _kind = "MeanEmbedding"

    def __init__(
        self,
        features: int | str = 512,
        *,
        inner: Any = "auto",
        device: str | torch.device = "auto",
        dtype: Any = "auto",
        memory: float | str = "auto",
        seed: int = 0,
    ) -> None:
        self.features = features
        self.inner = inner
        self.device = device
        self.dtype = dtype
        self.memory = memory
        self.seed = seed

    def fit(self, populations: Any, y: object = None) -> Self:
        """Set the scales and draw the frequencies, from a bounded sample of the agents."""
        options = EmbeddingOptions.parse(**self.get_params(deep=False))
        given = as_populations("populations", populations)
        given.require_finite_in_memory("populations")
        store = Store([("populations", given)])
        options = options.on(store)
        pilot = Pilot.draw(store, np.arange(len(store)), options.seed)
        embedder = options.fit_embedder(pilot, store)
        self._keep(embedder, store.schema and store.schema.of_agents())
        return self

    def transform(self, populations: Any) -> Array:
        """(m, features). Fourier features are the cosines, then the sines."""
        self._require_fitted()
        batches = as_batches(populations, self._schema, None, self.memory)
        budget = Budget.for_blocks(self.memory, resolve_device(self.device))
        embedder, rows, count = self._embedder, slice(0), sum(map(len, batches))
        out = torch.empty(count, embedder.features, dtype=embedder.dtype, device=budget.device)
        for (means,) in averages([embedder], [("populations", each) for each in batches], budget):
            rows = slice(rows.stop, rows.stop + len(means))
            out[rows] = means
        return as_answer(out, batches)

    def _keep(self, embedder: Embedder, schema: Schema | None) -> None:
        self._embedder, self._schema = embedder, schema
        self.inner_ = embedder.kernel.to_dict()

    def _fitted_to_tree(self) -> Tree:
        return {"embedder": self._embedder.to_tree(), "schema": schema_to_tree(self._schema)}

    def _restore(self, fitted: Tree) -> None:
        schema = schema_from_tree(fitted["schema"])
        self._keep(embedder_from_tree(fitted["embedder"]), schema)
