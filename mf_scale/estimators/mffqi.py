"""Mean-field fitted Q-iteration."""

from typing import Any, Self

import numpy as np
import torch

from mf_scale.coverage.coverage import Coverage
from mf_scale.data.arrays import Array, require_squarable, to_numpy
from mf_scale.data.labels import labels_from_tree, labels_to_tree
from mf_scale.data.populations import Populations
from mf_scale.data.shards import largest_share
from mf_scale.data.transitions import Transitions
from mf_scale.embedding.embedded import Embedded
from mf_scale.embedding.options import EmbeddingOptions, features_option
from mf_scale.errors import InputError
from mf_scale.estimators.base import KernelModel, choices, options_to_tree
from mf_scale.estimators.stages import Job
from mf_scale.fqi import diagnosis
from mf_scale.fqi.decisions import Decider, Decisions, checked_fallback, with_fallback
from mf_scale.fqi.problem import IterationOptions, Problem
from mf_scale.model.function import KernelFunction
from mf_scale.model.inputs import as_allowed, as_answer, as_batches
from mf_scale.parallel.ranks import Ranks, together
from mf_scale.parallel.signals import Signals
from mf_scale.ridge.plan import Size, SolverPlan
from mf_scale.ridge.uncertainty import Uncertainty
from mf_scale.runtime.options import is_auto
from mf_scale.runtime.progress import Advance, ignore
from mf_scale.runtime.shrinking import explaining_exhaustion
from mf_scale.storage.archive import Tree
from mf_scale.storage.files import PathLike
from mf_scale.tuning.options import ModelOptions
from mf_scale.tuning.reasons import why_this_pessimism


class MFFQI(KernelModel):
    """Learns Q(population, action) from logged transitions, and acts greedily on it.

    Args:
        gamma: the discount, in [0, 1).
        variant: "default", "paper" for Algorithm 1 to the letter, or its "deep_sets" form.
        features: the length of an embedding; "auto" is 512. "exact" sums the inner kernel over
            all pairs of agents instead, for small batches.
        inner: the kernel on agents: "multiscale" (the default), "rbf", "matern12", "matern32",
            "matern52", "relu", a dict with name and lengthscale, or a gpytorch kernel.
        view: what the outer kernel sees of a population: its embedding, "denoised" or "raw", or
            its columns' "moments".
        outer: the kernel on that view: "linear", "rbf" or a Matern, in the same forms.
        rank: how many directions of the embedding to keep; None keeps every feature.
        ridge: lambda in (K + n lambda I) alpha = y.
        pessimism: how hard to penalise actions that the log says little about; "auto" is 3.
        iterations: an integer takes exactly that many steps; "auto" goes on until `tol` is met.
        tol: the error allowed in Q, as a share of its spread; "auto" is 0.001.
        initial_q: Q_0, as a number, one per action, or an (n, A) array for the next states.
        q_bounds: (low, high), to which Q is truncated; "auto" follows from the rewards.
        solver: "direct" (Cholesky), "cg" (conjugate gradients) or "nystrom" (a few centres).
        centers: how many centres "nystrom" takes; "auto" adds them while they matter.
        backend: "keops", "triton" or "torch", for kernel products.
        device: a torch device; "auto" takes a CUDA GPU if there is one.
        dtype: "float32" or "float64", for embeddings and kernel products.
        memory: a budget such as "4GiB"; "auto" is what is free.
        seed: fixes every random choice.
        progress: show progress on standard error.

    Attributes:
        actions_: the distinct logged labels, sorted.
        settings_: the options with every choice filled in, which skip the tuning.
    """

    _kind = "MFFQI"

    def __init__(
        self,
        gamma: float = 0.95,
        *,
        variant: str = "default",
        features: int | str = "auto",
        inner: Any = "auto",
        view: str = "auto",
        outer: Any = "auto",
        rank: int | str | None = "auto",
        ridge: float | str = "auto",
        pessimism: float | str = "auto",
        iterations: int | str = "auto",
        tol: float | str = "auto",
        initial_q: Any = "auto",
        q_bounds: Any = "auto",
        solver: str = "auto",
        centers: int | str = "auto",
        backend: str = "auto",
        device: str | torch.device = "auto",
        dtype: Any = "auto",
        memory: float | str = "auto",
        seed: int = 0,
        progress: bool = False,
    ) -> None:
        self.gamma = gamma
        self.variant = variant
        self.features = features
        self.inner = inner
        self.view = view
        self.outer = outer
        self.rank = rank
        self.ridge = ridge
        self.pessimism = pessimism
        self.iterations = iterations
        self.tol = tol
        self.initial_q = initial_q
        self.q_bounds = q_bounds
        self.solver = solver
        self.centers = centers
        self.backend = backend
        self.device = device
        self.dtype = dtype
        self.memory = memory
        self.seed = seed
        self.progress = progress

    @explaining_exhaustion()
    def fit(self, data: Transitions | Embedded, checkpoint: PathLike | None = None) -> Self:
        """Learn from transitions, or from a batch that `mf.embed` made of them.

        Finished work goes to the folder `checkpoint`, from which the same call resumes. In a
        process group, all ranks make the call, share the work and get the model.
        """
        with Signals(checkpoint is not None) as signals, together() as ranks:
            self._fit(data, ranks, checkpoint, signals)
        return self

    def _fit(
        self, data: Transitions | Embedded, ranks: Ranks, folder: PathLike | None, signals: Signals
    ) -> None:
        if not isinstance(data, Transitions | Embedded):
            raise InputError(
                f"data is a {type(data).__name__}; give mf.Transitions(states, actions, rewards, "
                "next_states), mf.Transitions.from_chunks(folder) or the result of mf.embed."
            )
        given = self.get_params(deep=False)
        embedding, model = EmbeddingOptions.parse(**given), ModelOptions.parse(**given)
        options = IterationOptions.parse(data._steps, **given)
        require_squarable("rewards", data._steps.reward)
        if isinstance(data, Transitions):
            embedding = embedding.on(data._store, len(data._steps.labels))
        size = _size(data, embedding, model)
        engine, scratch = SolverPlan.plan(embedding, size, ranks.size, **given), None
        if isinstance(data, Transitions):
            own = int(embedding.result_bytes(data._store) * largest_share(data._store, ranks.size))
            engine, scratch = engine.holding(own, size)
        else:
            self._require_same_embedding(data, embedding)

        job = Job(data, embedding, options_to_tree(given), ranks, folder, signals)
        problem = Problem(job.vectors(scratch), data._steps, options, model.paper, engine)
        setting, tuned = job.tune(problem, model)
        regression = job.prepare(problem, setting, model.pessimism)
        bellman = problem.bellman(regression.group.own, regression.group)
        state, stopped = job.iterate(problem, bellman, regression)
        if stopped == "diverged":
            raise InputError(
                f"Q overflowed after {len(state.errors)} steps; set q_bounds, raise ridge or "
                "rescale the rewards."
            )

        assert state.fit is not None
        function = KernelFunction.of(problem.vectors, regression, state.fit)
        noise = diagnosis.noise_share(
            function, regression.pairs.points, problem.vectors, engine.seed
        )
        sections = {
            "data": problem.describe() | {"sampling_noise": noise, "explained": tuned["explained"]},
            "why": tuned["why"] | {"pessimism": why_this_pessimism(self.pessimism, model.paper)},
            "iteration": problem.report(bellman, state, stopped),
            **job.report(),
        }
        chosen = choices(problem.vectors.embedder, setting) | {"pessimism": model.pessimism}
        self.actions_, self._bounds = problem.labels, problem.bounds
        self._experience = Coverage.of(
            problem.vectors, problem.steps, regression.pairs, engine.seed
        )
        self._uncertainty, self._errors = regression.uncertainty(), state.errors
        problems = diagnosis.problems(problem, sections)
        self._finish(function, regression, chosen, sections, problems, warns=ranks.is_leader)

    def q_values(self, populations: Any, context: Any = None) -> Array:
        """(m, len(actions_)) estimates of Q*, less any penalty and truncated to `q_bounds`."""
        self._require_fitted()
        batches = as_batches(populations, self._function.schema, context, self.memory)
        return as_answer(self._function(batches, self.memory).clamp(*self._bounds), batches)

    def predict(self, populations: Any, context: Any = None, allowed: Any = None) -> np.ndarray:
        """(m,) labels of the best allowed actions. `allowed` is (m, len(actions_)) flags.

        It may also be a table or dict of flags, named after the actions.
        A model that was fitted on a table also takes a table, or a list of them. It holds one
        population for each episode and step, in that order, or just one without those columns.
        """
        self._require_fitted()
        labels = self.actions_ if allowed is None else None
        batches = as_batches(populations, self._function.schema, context, self.memory, labels)
        return self._choose(batches, allowed)[0]

    def decide(
        self, populations: Any, context: Any = None, allowed: Any = None, *, fallback: Any = None
    ) -> Decisions:
        """`predict`, with each choice's `margin` and its `uncertainty`, and whether it is `flagged`.

        A flag says that the population, or the action for it, is unlike anything logged. Flagged
        populations get the action `fallback`, if one is named and allowed.
        """
        self._require_fitted()
        fallback = None if fallback is None else checked_fallback(fallback, self.actions_)
        labels = self.actions_ if allowed is None else None
        batches = as_batches(populations, self._function.schema, context, self.memory, labels)
        allowed, decider = self._masks(batches, allowed), self._decider()
        maps = self._experience.embedder, self._experience.moment_map
        decisions = Decisions.joined(
            [
                decider(means[0], means[1], given, None if allowed is None else allowed[rows])
                for rows, means, given in self._function.blocks(maps, batches, self.memory)
            ]
        )
        return (
            decisions
            if fallback is None
            else with_fallback(decisions, fallback, self.actions_, allowed)
        )

    def _decider(self) -> Decider:
        return Decider(
            self._function, self._experience, self._uncertainty, self.actions_, self._bounds
        )

    def _choose(
        self, batches: list[Populations], allowed: Any = None, advance: Advance = ignore
    ) -> tuple[np.ndarray, np.ndarray]:
        """The best labels and the Q-values, from one pass over the agents."""
        allowed = self._masks(batches, allowed)
        values = to_numpy(self._function(batches, self.memory, advance))
        # Ranked before truncation, which would make ties.
        ranked = values if allowed is None else np.where(allowed, values, -np.inf)
        return self.actions_[ranked.argmax(axis=1)], values.clip(*self._bounds)

    def _masks(self, batches: list[Populations], given: Any) -> np.ndarray | None:
        if given is not None:
            allowed = as_allowed(
                given, self.actions_, self._function.schema, sum(map(len, batches))
            )
        elif masks := [batch.allowed for batch in batches if batch.allowed is not None]:
            allowed = np.concatenate(masks)
        else:
            return None
        if allowed.shape[1] != len(self.actions_):
            raise InputError(
                f"allowed has {allowed.shape[1]} columns; give one for each of the model's "
                f"actions, {self.actions_.tolist()}."
            )
        if not (possible := allowed.any(axis=1)).all():
            raise InputError(
                f"allowed[{possible.argmin()}] forbids every action; allow at least one."
            )
        return allowed

    def _require_same_embedding(self, batch: Embedded, asked: EmbeddingOptions) -> None:
        embedder = batch._vectors.embedder
        inner = asked.inner
        if inner.lengthscale is None:
            inner = inner.with_lengthscale(embedder.kernel.lengthscale)
        for name, wanted, found in (
            ("features", asked.identity()["features"], features_option(embedder)),
            ("inner", inner, embedder.kernel),
        ):
            is_implied = name == "inner" and self.variant == "deep_sets"
            if (is_implied or not is_auto(getattr(self, name))) and wanted != found:
                raise InputError(
                    f"{name} differs from the embedded batch's, which is {found}; leave it out, "
                    "or embed again with it."
                )

    def _fitted_to_tree(self) -> Tree:
        return super()._fitted_to_tree() | {
            "labels": labels_to_tree(self.actions_),
            "bounds": torch.from_numpy(np.array(self._bounds)),
            "errors": torch.tensor(self._errors, dtype=torch.float64),
            "experience": self._experience.to_tree(),
            # Pessimism, where there is any, holds the same.
            "uncertainty": None if self._function.pessimism else self._uncertainty.to_tree(),
        }

    def _restore(self, fitted: Tree) -> None:
        super()._restore(fitted)
        self.actions_ = labels_from_tree(fitted["labels"])
        self._bounds = tuple(fitted["bounds"].tolist())
        self._errors = fitted["errors"].tolist()
        self._experience = Coverage.from_tree(fitted["experience"])
        pessimism, kernel = self._function.pessimism, self._function.space.kernel
        self._uncertainty = (
            pessimism.uncertainty
            if pessimism
            else Uncertainty.from_tree(fitted["uncertainty"], kernel)
        )


def _size(data: Transitions | Embedded, embedding: EmbeddingOptions, model: ModelOptions) -> Size:
    """The largest regression that the tuning could lead to."""
    if isinstance(data, Transitions):
        features, columns, context = embedding.features, data._store.width, data._store.context
    else:
        embedder, context = data._vectors.embedder, data._vectors.context
        features, columns = embedder.features, len(embedder.centre)
    actions = len(data._steps.labels)
    width = model.widest(len(data), features, columns, actions) + context.shape[1]
    return Size(len(data), width, actions, has_queries=True, features=features)
