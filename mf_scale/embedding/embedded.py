"""Transitions whose populations have become vectors."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from mf_scale.data.arrays import select_rows
from mf_scale.data.steps import Steps
from mf_scale.data.transitions import Transitions
from mf_scale.embedding.vectors import EmbeddingOptions, Vectors
from mf_scale.errors import InputError
from mf_scale.runtime.archive import Tree, read_archive, write_archive
from mf_scale.runtime.files import PathLike, require_writable
from mf_scale.runtime.mapped import require_disk
from mf_scale.runtime.progress import Progress
from mf_scale.runtime.shrinking import explaining_exhaustion


class Embedded:
    """A batch made by `embed`. Fits on it never touch an agent again.

    `batch[rows]` selects transitions by slice, integers or mask, and shares the embeddings.
    """

    def __init__(self, vectors: Vectors, steps: Steps) -> None:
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

    @classmethod
    def _from_tree(cls, tree: Tree) -> "Embedded":
        return cls(Vectors.from_tree(tree["vectors"]), Steps.from_tree(tree["steps"]))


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
    progress: bool = False,
) -> Embedded:
    """Turn every population of `data` into its mean embedding, in one pass over the agents.

    The options are those of `MFFQI`. With `out`, the embeddings are written to that file instead
    of being held in memory, and the result reads them from there.
    """
    if not isinstance(data, Transitions):
        raise InputError(
            f"data is a {type(data).__name__}; give mf.Transitions, or use mf.MeanEmbedding for "
            "bare populations."
        )
    options = EmbeddingOptions.parse(
        features=features, inner=inner, seed=seed, dtype=dtype, device=device, memory=memory
    )
    size = options.result_bytes(data._store)
    if out is None:
        purpose = f"Holding {len(data._store):,} embeddings"
        options.budget.require(size, purpose, "embed to a file with mf.embed(data, out=...)")
        return embed_transitions(data, options, Progress(progress))
    require_writable(out)
    folder = Path(out).resolve().parent
    require_disk(folder, 2 * size, "write them elsewhere, or lower features")
    embed_transitions(data, options, Progress(progress), folder).save(out)
    return Embedded._from_tree(read_archive(out)[1])


def embed_transitions(
    data: Transitions, options: EmbeddingOptions, progress: Progress, scratch: Path | None = None
) -> Embedded:
    steps = data._steps
    return Embedded(Vectors.compute(data._store, steps.state, options, progress, scratch), steps)
