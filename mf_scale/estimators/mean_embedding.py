"""The embedding alone, as a scikit-learn transformer."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from functools import wraps
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import Tags

from mf_scale.config import Config
from mf_scale.data.arrays import Array
from mf_scale.data.containers import without_keys
from mf_scale.data.names import UNNAMED, ColumnNames
from mf_scale.data.populations import as_populations
from mf_scale.data.schema import Schema
from mf_scale.data.store import Store
from mf_scale.embedding.agent_sample import AgentSample
from mf_scale.embedding.averages import averages
from mf_scale.embedding.gradients import with_gradients
from mf_scale.embedding.maps import Embedder
from mf_scale.embedding.options import fit_embedder
from mf_scale.estimators.base import Estimator, for_populations
from mf_scale.model.inputs import as_answer, as_batches
from mf_scale.runtime.devices import dtype_name, resolve_device, resolve_dtype
from mf_scale.runtime.memory import Budget
from mf_scale.runtime.shrinking import explaining_exhaustion
from mf_scale.storage.records import stored


@stored()
class FittedEmbedding(NamedTuple):
    embedder: Embedder
    schema: Schema | None
    names: ColumnNames = UNNAMED


@dataclass(eq=False, repr=False)
class MeanEmbedding(ClassNamePrefixFeaturesOutMixin, TransformerMixin, Estimator):
    """Turns each population into the mean of its agents' random Fourier features.

    The inner product of two results approximates the mean of the inner kernel over all pairs of
    agents. The options are those of `MFFQI`. `set_output` and `get_feature_names_out` are scikit-learn's.

    Attributes:
        inner_: the inner kernel as a dict, with its lengthscales in the data's units.

    Example:
        >>> pair = [[[0.0]], [[1.0]]]  # Two populations of one agent.
        >>> a, b = mf.MeanEmbedding(inner={"name": "rbf", "lengthscale": 1}).fit(pair).transform(pair)
        >>> print(f"{a @ b:.1f}, {np.exp(-1 / 2):.1f}")
        0.6, 0.6
    """

    _kind, _record = "MeanEmbedding", FittedEmbedding

    features: int | str = 512
    _: KW_ONLY
    inner: Any = "auto"
    device: str | torch.device = "auto"
    dtype: Any = "auto"
    memory: float | str = "auto"
    seed: int = 0

    @explaining_exhaustion()
    def fit(self, populations: Any, y: object = None) -> Self:
        """Set the scales and draw the frequencies, from a bounded sample of the agents.

        Returns:
            This transformer.
        """
        options = Config.parse(self._options()).embedding
        given = as_populations("populations", populations)
        given.require_finite_in_memory("populations")
        store = Store([("populations", given)])
        options = options.on(store)
        options.require_memory(store)
        sample = AgentSample.draw(store, np.arange(len(store)), options.seed)
        schema = store.schema and store.schema.of_agents()
        names = ColumnNames(store.names.state)
        self._keep(FittedEmbedding(fit_embedder(sample, store, options), schema, names))
        return self

    def fit_transform(self, X: Any, y: object = None) -> Array:
        """`fit` and then `transform`. The populations `X` are read once, as a generator needs."""
        populations = X if hasattr(X, "iloc") else without_keys(X)  # `set_output` needs its index.
        return self.fit(populations).transform(populations)

    @explaining_exhaustion()
    def transform(self, populations: Any) -> Array:
        """Embed m populations. Gradients flow back to a tensor of agents that requires them.

        Returns:
            An (m, features) array or tensor. Fourier features are the cosines, then the sines.
        """
        self._require_fitted()
        embedder = self.fitted_.embedder
        batches = as_batches(populations, self.fitted_, None, self.memory)
        budget = Budget.for_blocks(self.memory, resolve_device(self.device))
        rows, count = slice(0), sum(map(len, batches))
        out = torch.empty(count, embedder.features, dtype=embedder.dtype, device=budget.device)
        for (means,) in averages([embedder], [("populations", each) for each in batches], budget):
            rows = slice(rows.stop, rows.stop + len(means))
            out[rows] = means
        if batches[0].tracked is not None and torch.is_grad_enabled():
            return with_gradients(out.to(batches[0].tracked.device), embedder, batches[0])
        return as_answer(out, batches)

    def __sklearn_tags__(self) -> Tags:
        tags = for_populations(super().__sklearn_tags__())
        tags.transformer_tags.preserves_dtype = [dtype_name(resolve_dtype(self.dtype) or "float32")]
        return tags

    @property
    def _n_features_out(self) -> int:
        return self.fitted_.embedder.features

    def _keep(self, fitted: FittedEmbedding) -> None:
        self.fitted_, self.inner_ = fitted, fitted.embedder.kernel.to_tree()


def _by_its_own_name(wrapped: Callable[..., Array]) -> Callable[..., Array]:
    """The wrapper that scikit-learn adds for `set_output` would rename the argument to X."""

    @wraps(wrapped)
    def transform(self: MeanEmbedding, populations: Any) -> Array:
        self._require_fitted()
        # It would also give a long table's index to the result, which has fewer rows.
        is_long = hasattr(populations, "columns") and self.fitted_.schema is not None
        return wrapped(self, [populations] if is_long else populations)

    return transform


MeanEmbedding.transform = _by_its_own_name(MeanEmbedding.transform)  # type: ignore[method-assign]
