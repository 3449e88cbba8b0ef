"""`embed`: the pass over the agents on its own, so that many fits can share it."""

from pathlib import Path
from typing import Any

import numpy as np
import torch

from mf_scale.config import Config
from mf_scale.data.store import Store
from mf_scale.data.transitions import Transitions, log_of
from mf_scale.embedding.embedded import Embedded, fingerprint, restore_batch, unpack
from mf_scale.embedding.options import EmbeddingOptions
from mf_scale.embedding.sharding import gather
from mf_scale.embedding.summaries import Summaries, checksum_of_maps
from mf_scale.embedding.summarise import summarise
from mf_scale.errors import InputError
from mf_scale.estimators.mffqi import MFFQI
from mf_scale.model.encoding import Encoding
from mf_scale.parallel.job import Job
from mf_scale.runtime.mapped import require_disk
from mf_scale.runtime.options import is_auto
from mf_scale.runtime.shrinking import explaining_exhaustion
from mf_scale.storage import Tree
from mf_scale.storage.archive import read_archive
from mf_scale.storage.files import PathLike, require_writable


@explaining_exhaustion()
def embed(
    data: Transitions,
    *,
    like: Any = None,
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

    The other options are those of `MFFQI`, and checkpoints and ranks work as for its `fit`. The `seed`
    also fixes the centres of later fits.

    Args:
        like: an earlier batch or a fitted `MFFQI`. Its features are used, so that the result can be
            joined to that batch, or can evaluate that model.
        out: a file for the embeddings, which are then not held in memory.

    Returns:
        A batch that can take the log's place in fits and evaluations.

    Example:
        >>> log = mf.envs.make("herding").sample(40, 50)
        >>> mf.embed(log, features=64)
        Embedded(40 transitions, 64 features)
    """
    encoding = None if like is None else _encoding(like, features, inner, dtype)
    maps = encoding.maps if encoding else None

    def identity() -> Tree:
        return fingerprint(_checked(data)) | {"like": maps and checksum_of_maps(maps)}

    with Job.open(identity, checkpoint, progress) as job:
        (store, steps), ranks = log_of(_checked(data))[:2], job.ranks
        given = {"features": features, "inner": inner, "seed": seed, "dtype": dtype}
        config = Config.parse(given | {"device": device, "memory": memory})
        options = config.embedding.on(store, len(steps.labels))
        if encoding:
            store, options = encoding.matched(store), options.like(encoding.maps[0])
            encoding.require_context(store)
        ranks.require_same({"having out=": out is not None})
        scratch = _make_room(store, options, out, ranks.size)
        own = summarise(store, steps.state, steps.reward, options, job, scratch, maps)
        keeps = out is None or ranks.is_leader
        batch = Embedded(gather(own, np.arange(len(store)), ranks, scratch, keeps), steps)
        batch.reward_sources = data.reward_sources
        if out is None:
            return batch
        if ranks.is_leader:
            batch.save(out)
        ranks.barrier()
        return restore_batch(read_archive(out, is_fresh=True)[1])


def _encoding(like: Any, *options: Any) -> Encoding:
    if not all(map(is_auto, options)):
        raise InputError("like sets features, inner and dtype; leave those out.")
    if isinstance(like, MFFQI):
        return like.__policy__().encoding
    if not isinstance(like, Embedded) or not isinstance(summaries := unpack(like)[0], Summaries):
        raise InputError(
            f"like is a {type(like).__name__}; give an embedded batch or a fitted MFFQI."
        )
    return Encoding(summaries.maps, summaries.schema, summaries.names, summaries.context.shape[1])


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
