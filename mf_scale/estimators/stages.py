"""The stages of a fit that ranks share and a checkpoint keeps."""

import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from mf_scale.data.transitions import Transitions
from mf_scale.embedding.embedded import Embedded
from mf_scale.embedding.options import EmbeddingOptions
from mf_scale.embedding.sharding import EmbeddingJob, collected
from mf_scale.embedding.summaries import Summaries
from mf_scale.embedding.views.raw import MOST_SAMPLED
from mf_scale.fqi.bellman import Bellman, State, iterate
from mf_scale.fqi.problem import Problem
from mf_scale.parallel.partition import UNSHARED, RowPartition
from mf_scale.parallel.ranks import Ranks
from mf_scale.parallel.signals import Signals
from mf_scale.ridge.prepare import Hyperparameters, ModelSpec, Regression
from mf_scale.runtime.progress import Progress
from mf_scale.runtime.sampling import pick_rows
from mf_scale.storage.archive import Tree, digest
from mf_scale.storage.checkpoint import Checkpoint
from mf_scale.storage.files import PathLike
from mf_scale.tuning.options import ModelOptions
from mf_scale.tuning.reasons import reasons

_NOT_IN_THE_ANSWER = ("device", "memory", "progress")
_LEAST_SECONDS, _WORK_PER_SAVE = 2.0, 20  # Between saves: so long, and so many times the last one.


class Job:
    """`options` are the estimator's, as they would be saved."""

    def __init__(
        self,
        data: Transitions | Embedded,
        embedding: EmbeddingOptions,
        options: Tree,
        ranks: Ranks,
        folder: PathLike | None,
        signals: Signals,
    ) -> None:
        self._ranks, self._signals = ranks, signals
        self.progress = Progress(options["progress"], ranks)
        self._is_plain = ranks.size == 1 and folder is None
        identity = {} if self._is_plain else data._identity() | _settings(options, embedding)
        ranks.require_same(identity | {"having a checkpoint": folder is not None})
        self._checkpoint = Checkpoint(folder, "fit", identity, ranks)
        self._data, self._resumed_at = data, 0
        self._shards: Tree | None = None
        if isinstance(data, Transitions):
            self._embedding = EmbeddingJob(data, embedding, ranks, folder)

    def vectors(self, scratch: Path | None) -> Summaries:
        """On every rank, at least the populations that tuning and the model's memory sample."""
        if isinstance(self._data, Embedded):
            self._own = self._data._vectors
            return self._own
        self._own, steps = self._embedding.run(self.progress, scratch), self._data._steps
        self._shards = self._embedding.counts
        self._checkpoint.narrow({"the data's agents": self._embedding.checksum})
        if self._own.held is None:
            return self._own
        with self.progress.stage("sample"):
            rows = pick_rows(len(steps), MOST_SAMPLED, self._own.embedder.seed)
            numbers = np.union1d(steps.state[rows], steps.next_state[rows])
            return collected(self._own, numbers, self._ranks, scratch)

    def tune(self, problem: Problem, model: ModelOptions) -> tuple[Hyperparameters, Tree]:
        """The setting, with `why` it was chosen and how much of the targets it `explained`."""

        def search() -> Tree:
            tuner = problem.tune(model)
            space, ridge = tuner.setting
            found = {"space": space.to_tree(), "ridge": ridge}
            return found | {"why": reasons(tuner), "explained": tuner.explained}

        with self.progress.stage("tune"):
            tuned = self._checkpoint.agreed("setting", search)
        space = ModelSpec.from_tree(tuned["space"]).to(problem.engine.budget.device)
        return Hyperparameters(space, tuned["ridge"]), tuned

    def prepare(self, problem: Problem, setting: Hyperparameters, pessimism: float) -> Regression:
        engine, count = problem.engine, len(problem.steps)
        group = RowPartition(self._ranks, count) if engine.ranks > 1 else UNSHARED
        with self.progress.stage("prepare"):
            read = self._projected(problem, setting.space) if self._ranks.size > 1 else None
            return problem.regression(setting, pessimism, engine, group=group, read=read)

    def iterate(
        self, problem: Problem, bellman: Bellman, regression: Regression
    ) -> tuple[State, str]:
        """The last state, and why it is the last."""
        options, group = problem.options, bellman.group
        with self.progress.stage("iterate", options.iterations) as advance:
            state, between_steps = problem.start(bellman), self._ranks.check
            if self._checkpoint.folder is not None:
                if saved := self._ranks.broadcast(lambda: self._checkpoint.load("iteration") or {}):
                    state = State.from_tree(saved["state"], group, state.targets.device)
                    regression.restore(saved["regression"])
                    self._resumed_at = len(state.errors)
                    advance(self._resumed_at)
                between_steps = self._saver(state, regression, group)
            with self._signals.deferred():
                steps, tol = options.iterations, options.tol
                stopped = iterate(state, bellman, regression, steps, tol, advance, between_steps)
        return state, stopped

    def report(self) -> Tree:
        """The summary's last sections."""
        job = {
            "ranks": self._ranks.size,
            "shards": self._shards,
            "resumed_at_step": self._resumed_at,
            "exchanged_bytes": self.progress.exchanged,
        }
        return ({} if self._is_plain else {"job": job}) | {"seconds": self.progress.seconds}

    def _projected(self, problem: Problem, space: ModelSpec) -> Callable[[np.ndarray], Tensor]:
        """Each rank projects its own populations, and all get the few coordinates that result."""
        used, held = np.union1d(problem.steps.state, problem.steps.next_state), self._own.held
        own = used[self._ranks.part_of(len(used))] if held is None else np.intersect1d(used, held)
        points = space.read(self._own, own, problem.engine.budget)

        def places(numbers: np.ndarray) -> Tensor:
            return torch.as_tensor(np.searchsorted(used, numbers), device=points.device)

        table = points.new_zeros(len(used), points.shape[1]).index_copy_(0, places(own), points)
        table = self._ranks.reduce(table)
        return lambda numbers: table[places(numbers)]

    def _saver(
        self, state: State, regression: Regression, group: RowPartition
    ) -> Callable[[], None]:
        due = time.monotonic() + _LEAST_SECONDS

        def save_if_due() -> None:
            nonlocal due
            start = time.monotonic()
            wishes = torch.tensor([self._signals.caught, start >= due], device="cpu")
            signal, is_due = group.ranks.reduce(wishes, "MAX").tolist()
            if signal or is_due:
                tree = {"state": state.to_tree(group), "regression": regression.to_tree()}
                if self._ranks.is_leader:
                    self._checkpoint.save("iteration", tree)
                group.ranks.barrier()  # No rank may leave before the file is whole.
                now = time.monotonic()
                due = now + max(_LEAST_SECONDS, _WORK_PER_SAVE * (now - start))
            if signal:
                self._signals.stop(signal)

        return save_if_due


def _settings(options: Tree, embedding: EmbeddingOptions) -> Tree:
    """All the options that shape the answer."""
    return {"the type of device": embedding.budget.device.type} | {
        name: f"checksum {digest({name: value})}" if isinstance(value, Tensor) else value
        for name, value in options.items()
        if name not in _NOT_IN_THE_ANSWER
    }
