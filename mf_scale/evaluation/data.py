"""A log, made ready for judging policies on it."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from mf_scale.coverage.behaviour import FOLDS, deal
from mf_scale.coverage.fingerprint import Recognition
from mf_scale.data.populations import Populations
from mf_scale.data.store import Part, Store
from mf_scale.data.transitions import Transitions
from mf_scale.embedding.embedded import Embedded
from mf_scale.embedding.options import EmbeddingOptions
from mf_scale.embedding.summaries import Summaries
from mf_scale.errors import InputError
from mf_scale.estimators.mffqi import MFFQI
from mf_scale.evaluation.starts import find_starts
from mf_scale.fqi.problem import IterationOptions, Problem
from mf_scale.model.inputs import as_batches
from mf_scale.ridge.plan import Size, SolverPlan
from mf_scale.ridge.prepare import Hyperparameters
from mf_scale.runtime.progress import Progress
from mf_scale.tuning.options import ModelOptions

_LEAST_TRANSITIONS = 4 * FOLDS
_TUNED = ("view", "outer", "rank", "ridge")


class EvaluationData:
    """`model` lends its scaling, so that the agents are read only once.

    Attributes:
        labels, action: the actions that occur, and each transition's place among them.
        run: each transition's episode, or stretch of one. Runs are resampled whole.
        fold: the part of the log that each transition is held out with.
        starts: the transitions over whose states a value is averaged.
        doubts: those that hold for any policy.
    """

    def __init__(
        self, data: Transitions | Embedded, gamma: float, model: MFFQI | None, **options: Any
    ) -> None:
        if len(data) < _LEAST_TRANSITIONS:
            raise InputError(
                f"data has {len(data)} transitions; an evaluation needs {_LEAST_TRANSITIONS} or more."
            )
        self.data, self.gamma, self.steps = data, gamma, data._steps
        self._given = MFFQI(gamma, **options).get_params(deep=False)
        self._options = EmbeddingOptions.parse(**self._given)
        self.budget, self.seed = self._options.budget, self._options.seed
        logged, self.action = np.unique(self.steps.action, return_inverse=True)
        self.labels = self.steps.labels[logged]
        self.store: Store | None = None  # That of `vectors`.
        self._embedded: list[Summaries] = [data._vectors] if isinstance(data, Embedded) else []
        if model is not None:
            self.vectors = self.vectors_for(model)
        else:
            self.vectors = data._vectors if isinstance(data, Embedded) else self._embed(data._store)
        self.allowed = None if self.vectors.allowed is None else self.vectors.allowed[:, logged]
        self.run = self.steps.runs()
        self.fold = deal(self.run, self.seed)
        self.starts, self.doubts = find_starts(self.steps, self.vectors)
        self._recognised: dict[MFFQI, Recognition] = {}

    def vectors_for(self, model: MFFQI) -> Summaries:
        """The populations as that model sees them."""
        own, schema = model._experience, model._function.schema
        for vectors in self._embedded:
            is_alike = _same(own.embedder.to_tree(), vectors.embedder.to_tree())
            if is_alike and _same(own.moment_map.to_tree(), vectors.moment_map.to_tree()):
                return _with_context_for(model, vectors)
        if isinstance(self.data, Embedded):
            raise InputError(
                "data was embedded with another scaling than the model's; give the log itself, or "
                "embed it whole and take the rows for fitting and for evaluation from one batch."
            )
        store = self.data._store
        store = store if schema is None else Store(_Matched(store, model))
        return _with_context_for(model, self._embed(store, (own.embedder, own.moment_map)))

    def allowed_of(self, labels: np.ndarray, numbers: np.ndarray) -> np.ndarray | None:
        """The masks of some populations, for a model's labels. What the log lacks is allowed."""
        if self.allowed is None:
            return None
        return ~(
            ~self.allowed[numbers] @ (self.labels.astype(object)[:, None] == labels.astype(object))
        )

    def recognition(self, model: MFFQI) -> Recognition:
        """With about what share of this log the model was fitted on."""
        if model not in self._recognised:
            seen, rewards = model._experience.witnesses.recognise(
                self.vectors_for(model), self.steps
            )
            share = seen * model._summary["data"]["transitions"] / len(self.steps)
            self._recognised[model] = Recognition(share, rewards)
        return self._recognised[model]

    def setting(self, model: MFFQI | None) -> Hyperparameters:
        """The kernel for this log. A model's own choices would pass its blind spots on."""
        if model is not None and self._is_default_fit(model):
            return Hyperparameters(
                model._function.space.to(self.budget.device), model.settings_["ridge"]
            )
        options = ModelOptions.parse(**self._given)
        iteration = IterationOptions.parse(self.steps, **self._given)
        engine = self.engine(self._given, 1)
        return Problem(self.vectors, self.steps, iteration, False, engine).tune(options).setting

    def engine(self, given: dict[str, Any], width: int, rows: int = 1) -> SolverPlan:
        return SolverPlan.plan(self._options, Size(rows, width, len(self.labels), True), **given)

    def _is_default_fit(self, model: MFFQI) -> bool:
        is_default = all(
            isinstance(v := getattr(model, name), str) and v == "auto" for name in _TUNED
        )
        space, counts = model._function.space, np.bincount(self.action).tolist()
        share, rewards = self.recognition(model)
        return (
            is_default
            and not space.paper
            and (model.gamma, model._summary["data"]["action_counts"]) == (self.gamma, counts)
            and share > 0.9
            and rewards is not None
        )

    def _embed(self, store: Store, maps: Any = None) -> Summaries:
        options, self.store = self._options, self.store or store
        if maps is not None:
            options = replace(options, features=maps[0].features, dtype=maps[0].dtype)
        size = Size(len(self.steps), 32, len(self.labels), True)
        _, scratch = self.engine(self._given, 1).holding(options.result_bytes(store), size)
        progress = Progress(self._given["progress"])
        self._embedded.append(
            Summaries.compute(store, self.steps.state, options, progress, scratch, maps)
        )
        return self._embedded[-1]


class _Matched:
    """A store's parts, with their columns matched to a model's."""

    def __init__(self, store: Store, model: MFFQI) -> None:
        self._store, self._schema = store, model._function.schema

    def __iter__(self) -> Iterator[Part]:
        for name, part in self._store.parts:
            matched: Populations = as_batches(part, self._schema, None, "auto")[0]
            matched.schema = self._schema
            yield name, matched


def _with_context_for(model: MFFQI, vectors: Summaries) -> Summaries:
    fitted = len(model._function.space.projection.context_centre)
    if vectors.context.shape[1] != fitted:
        raise InputError(
            f"data has {vectors.context.shape[1]} context columns, but the model was fitted on "
            f"{fitted}; give the same context as in training."
        )
    return vectors


def _same(left: Any, right: Any) -> bool:
    if isinstance(left, dict):
        return left.keys() == right.keys() and all(_same(left[key], right[key]) for key in left)
    return torch.equal(left.cpu(), right.cpu()) if isinstance(left, torch.Tensor) else left == right
