"""`embed`: the pass over the agents on its own, so that many fits can share it."""

from pathlib import Path
from typing import Any

import numpy as np
import torch

from mf_scale.config import Config
from mf_scale.data.store import Store
from mf_scale.data.transitions import Transitions, log_of
from mf_scale.embedding.embedded import Embedded, fingerprint, restore_batch
from mf_scale.embedding.options import EmbeddingOptions
from mf_scale.embedding.sharding import gather
from mf_scale.embedding.summarise import summarise
from mf_scale.errors import InputError
from mf_scale.parallel.job import Job
from mf_scale.runtime.mapped import require_disk
from mf_scale.runtime.shrinking import explaining_exhaustion
from mf_scale.storage.archive import read_archive
from mf_scale.storage.files import PathLike, require_writable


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
    with Job.open(lambda: fingerprint(_checked(data)), checkpoint, progress) as job:
        (store, steps), ranks = log_of(_checked(data))[:2], job.ranks
        given = {"features": features, "inner": inner, "seed": seed, "dtype": dtype}
        config = Config.parse(given | {"device": device, "memory": memory})
        options = config.embedding.on(store, len(steps.labels))
        ranks.require_same({"having out=": out is not None})
        scratch = _make_room(store, options, out, ranks.size)
        own = summarise(store, steps.state, options, job, scratch)
        keeps = out is None or ranks.is_leader
        batch = Embedded(gather(own, np.arange(len(store)), ranks, scratch, keeps), steps)
        if out is None:
            return batch
        if ranks.is_leader:
            batch.save(out)
        ranks.barrier()
        return restore_batch(read_archive(out, is_fresh=True)[1])


def _checked(data: object) -> Transitions:
    if not isinstance(data, Transitions):
        raise InputError(
            f"data is a {type(data).__name__}; give mf.Transitions, or use mf.MeanEmbedding for bare "
            "populations."
        )
    return data


def _make_room(
    store: Store, options: EmbeddingOptions, out: PathLike | None, ranks: int
) -> Path | None:
    """The folder for scratch files, if the embeddings go to disk."""
    size = options.result_bytes(store)
    if out is None:
        own = size / ranks if ranks > 1 else 0  # A rank holds its own part while it gathers all.
        purpose = f"Holding {len(store):,} embeddings"
        needs = size + own + options.setup_bytes(store)
        options.budget.require(needs, purpose, "embed to a file with mf.embed(data, out=...)")
        return None
    options.require_memory(store)
    require_writable(out)
    folder = Path(out).resolve().parent
    require_disk(folder, 2 * size, "write them elsewhere, or lower features")
    return folder
