"""What a stage can be wrapped in: timing, other ranks, and a checkpoint."""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Protocol, TypeVar

import torch

from mf_scale.parallel.distributed import together
from mf_scale.parallel.ranks import SOLO, Ranks
from mf_scale.parallel.signals import Signals
from mf_scale.runtime.progress import Advance, Progress
from mf_scale.storage import Tree
from mf_scale.storage.checkpoint import Checkpoint, identity_of, is_saved
from mf_scale.storage.files import PathLike
from mf_scale.storage.records import from_tree, to_tree

Result = TypeVar("Result")

# A loop is saved at most this often, and only after working this many times as long as a save takes.
_LEAST_SECONDS, _WORK_PER_SAVE = 2.0, 20


class Loop(Protocol):
    """Work that can be saved between its steps."""

    ranks: Ranks  # Those that take each step together.

    @property
    def total(self) -> int | None:
        """The number of steps, if it is known."""

    @property
    def steps_taken(self) -> int: ...

    def snapshot(self) -> Tree: ...

    def restore(self, snapshot: Tree) -> None: ...


class Job:
    """One call of the library. It is plain if it has one process and no checkpoint folder.

    Attributes:
        shards: how many shards of agents were embedded, and how many came from the checkpoint.
    """

    def __init__(
        self, progress: bool = False, ranks: Ranks = SOLO, folder: PathLike | None = None
    ) -> None:
        self.ranks, self.is_plain = ranks, ranks.size == 1 and folder is None
        self.shards: Counter[str] = Counter()
        self._folder, self._signals = folder, Signals(listens=False)
        self._progress = Progress(progress and ranks.is_leader)
        self._data: Tree = {}
        self._checkpoints: list[Checkpoint] = []
        self._exchanged: dict[str, int] = {}
        self._resumed_at = 0

    @classmethod
    @contextmanager
    def open(
        cls, fingerprint: Callable[[], Tree], folder: PathLike | None, progress: bool
    ) -> Iterator["Job"]:
        """Join the other ranks, if there are any. `fingerprint` identifies the data."""
        with Signals(folder is not None) as signals, together() as ranks:
            job = cls(progress, ranks, folder)
            job._signals, job._data = signals, {} if job.is_plain else fingerprint()
            ranks.require_same(job._data | {"having a checkpoint": folder is not None})
            yield job

    @contextmanager
    def stage(self, name: str, total: int | None = None) -> Iterator[Advance]:
        """Time a stage. Reporting progress also notices if another rank has failed."""
        before = self.ranks.exchanged
        with self._progress.stage(name, total) as show:

            def advance(amount: int) -> None:
                self.ranks.check()
                show(amount)

            yield advance
        self._exchanged[name] = self.ranks.exchanged - before

    def checkpoint(self, name: str, options: Tree) -> Checkpoint:
        """Where work with these options is kept. Ranks or a folder that differ are refused."""
        self.ranks.require_same(options)
        checkpoint = Checkpoint(self._folder, name, self._data | options)
        if self._folder is not None:
            self.ranks.broadcast(checkpoint.inspect)
        self._checkpoints.append(checkpoint)
        return checkpoint

    def has_saved(self, stage: str, name: str) -> bool:
        """Whether the folder has that file. Its content is not checked."""
        if (folder := self._folder) is None:
            return False
        return self.ranks.broadcast(lambda: {"it": is_saved(folder, stage, name)})["it"]

    def saved_identity(self, stage: str, name: str) -> Tree:
        """That of the job which left the file. It is empty if there is none."""
        if (folder := self._folder) is None:
            return {}
        return self.ranks.broadcast(lambda: identity_of(folder, stage, name))

    def identify(self, more: Tree) -> None:
        """Add to every checkpoint's identity a fact that was not known at the start."""
        for checkpoint in self._checkpoints:
            checkpoint.identity |= more

    def recall(self, checkpoint: Checkpoint, name: str, kind: type[Result]) -> Result | None:
        """A stage's result, if the checkpoint has it."""
        return from_tree(kind, self._saved(checkpoint, name))

    def share(
        self, checkpoint: Checkpoint, name: str, kind: type[Result], stage: Callable[[], Result]
    ) -> Result:
        """Run a stage on the leader only, save its result, and give that to every rank."""

        def run_and_save() -> Tree:
            checkpoint.save(name, tree := to_tree(stage()))
            return tree

        return stage() if self.is_plain else from_tree(kind, self.ranks.broadcast(run_and_save))

    @contextmanager
    def looping(self, checkpoint: Checkpoint, loop: Loop) -> Iterator[Callable[[], None]]:
        """Resume `loop`, and yield the function for it to call before each step."""
        with self.stage("iterate", loop.total) as advance:
            if saved := self._saved(checkpoint, "iteration"):
                loop.restore(saved)
                self._resumed_at = loop.steps_taken
                advance(self._resumed_at)
            due = time.monotonic() + _LEAST_SECONDS

            def before_step() -> None:
                nonlocal due
                advance(1)
                if self._folder is not None:
                    due = self._save_if_due(checkpoint, loop, due)

            with self._signals.deferred():
                yield before_step

    def report(self) -> Tree:
        """The last sections of a model's summary."""
        job = {
            "ranks": self.ranks.size,
            "shards": dict(self.shards) or None,
            "resumed_at_step": self._resumed_at,
            "exchanged_bytes": self._exchanged,
        }
        return ({} if self.is_plain else {"job": job}) | {"seconds": self._progress.seconds}

    def _saved(self, checkpoint: Checkpoint, name: str) -> Tree | None:
        if self._folder is None:
            return None
        return self.ranks.broadcast(lambda: checkpoint.load(name) or {}) or None

    def _save_if_due(self, checkpoint: Checkpoint, loop: Loop, due: float) -> float:
        """Save if any rank's time is up or any was told to stop. Returns when to save next."""
        start = time.monotonic()
        wishes = torch.tensor([self._signals.caught, start >= due], device="cpu")
        signal, is_due = loop.ranks.reduce(wishes, "MAX").tolist()
        if not (signal or is_due):
            return due
        snapshot = loop.snapshot()
        if self.ranks.is_leader:
            checkpoint.save("iteration", snapshot)
        loop.ranks.barrier()  # No rank may leave before the file is complete.
        if signal:
            self._signals.stop(signal)
        now = time.monotonic()
        return now + max(_LEAST_SECONDS, _WORK_PER_SAVE * (now - start))
