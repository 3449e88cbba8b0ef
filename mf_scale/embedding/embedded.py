"""Transitions whose populations have become vectors."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from mf_scale.data.arrays import select_rows
from mf_scale.data.steps import Steps
from mf_scale.data.transitions import Transitions
from mf_scale.embedding.options import EmbeddingOptions
from mf_scale.embedding.sharding import EmbeddingJob, collected
from mf_scale.embedding.summaries import Summaries
from mf_scale.errors import InputError
from mf_scale.parallel.ranks import Ranks, together
from mf_scale.parallel.signals import Signals
from mf_scale.runtime.mapped import require_disk
from mf_scale.runtime.progress import Progress
from mf_scale.runtime.shrinking import explaining_exhaustion
from mf_scale.storage.archive import Tree, digest, read_archive, write_archive
from mf_scale.storage.files import PathLike, require_writable


class Embedded:
    """A batch made by `embed`. Fits on it never touch an agent again.

    `batch[rows]` selects transitions by slice, integers or mask, and shares the embeddings.
    """

    def __init__(self, vectors: Summaries, steps: Steps) -> None:
        self._vectors, self._steps = vectors, steps

    def __len__(self) -> int:
        return len(self._steps)

    def __getitem__(self, rows: Any) -> "Embedded":
        return Embedded(self._vectors, self._steps.take(select_rows(rows, len(self))))

    def __repr__(self) -> str:
        return f"Embedded({len(self):,} transitions, {self._vectors.embedder.features} features)"

    def save(self, path: PathLike) -> None:
        """Write the batch for `mf.load`, which maps it instead of reading it into memory."""
        require_writable(path)
        vectors, steps = self._vectors, self._steps
        used, renumbered = np.unique([steps.state, steps.next_state], return_inverse=True)
        if len(used) < len(vectors.embeddings):
            vectors = vectors.take(used, Path(path).resolve().parent)
            steps = replace(steps, state=renumbered[0], next_state=renumbered[1])
        write_archive(path, "Embedded", {"vectors": vectors.to_tree(), "steps": steps.to_tree()})

    def _identity(self) -> Tree:
        # Each population's moments vouch for its embedding, which is far longer.
        populations = digest(self._vectors.to_tree(embeddings=False))
        return self._steps.identity() | {"the data's populations": populations}

    @classmethod
    def _from_tree(cls, tree: Tree) -> "Embedded":
        return cls(Summaries.from_tree(tree["vectors"]), Steps.from_tree(tree["steps"]))


@explaining_exhaustion()
def embed(
    data: Transitions,
    *,
    features: int | str = "auto",
    inner: Any = "auto",
    seed: int = 0,
    device: str | torch.device = "auto",
    dtype: Any = "auto",
    memory: float | str = "auto",
    out: PathLike | None = None,
    checkpoint: PathLike | None = None,
    progress: bool = False,
) -> Embedded:
    """Turn every population of `data` into its mean embedding, in one pass over the agents.

    The options are those of `MFFQI`. With `out`, the embeddings are written to that file instead
    of being held in memory, and the result reads them from there. `checkpoint` is a folder for
    finished shards, from which the same call resumes. In a process group the ranks share the work,
    and each gets the whole result.
    """
    with Signals(checkpoint is not None), together() as ranks:
        if not isinstance(data, Transitions):
            raise InputError(
                f"data is a {type(data).__name__}; give mf.Transitions, or use mf.MeanEmbedding "
                "for bare populations."
            )
        options = EmbeddingOptions.parse(
            features=features, inner=inner, seed=seed, dtype=dtype, device=device, memory=memory
        ).on(data._store, len(data._steps.labels))
        ranks.require_same({"having out=": out is not None})
        scratch = _make_room(data, options, out, ranks)
        job = EmbeddingJob(data, options, ranks, checkpoint)
        vectors, keeps = job.run(Progress(progress, ranks), scratch), out is None or ranks.is_leader
        vectors = collected(vectors, np.arange(len(data._store)), ranks, scratch, keeps)
        batch = Embedded(vectors, data._steps)
        if out is None:
            return batch
        if ranks.is_leader:
            batch.save(out)
        ranks.barrier()
        return Embedded._from_tree(read_archive(out, is_fresh=True)[1])


def _make_room(
    data: Transitions, options: EmbeddingOptions, out: PathLike | None, ranks: Ranks
) -> Path | None:
    """The folder for scratch files, if the embeddings go to disk."""
    size = options.result_bytes(data._store)
    copied = size / ranks.size if ranks.size > 1 else 0  # A rank's own, while it collects all.
    if out is None:
        purpose = f"Holding {len(data._store):,} embeddings"
        remedy = "embed to a file with mf.embed(data, out=...)"
        options.budget.require(size + copied, purpose, remedy)
        return None
    require_writable(out)
    folder = Path(out).resolve().parent
    require_disk(folder, 2 * size, "write them elsewhere, or lower features")
    return folder
