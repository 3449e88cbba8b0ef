"""`concat`: several logs as one."""

import tempfile
from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from mf_scale.data.arrays import Array, to_numpy
from mf_scale.data.chunks import join, joined_steps
from mf_scale.data.labels import mask_columns
from mf_scale.data.logs import Log
from mf_scale.data.populations import Populations
from mf_scale.data.schema import Schema
from mf_scale.data.steps import Steps
from mf_scale.data.store import Outline, Store
from mf_scale.data.transitions import Transitions, transitions_of
from mf_scale.embedding.embedded import Embedded, unpack
from mf_scale.embedding.noise import SamplingNoise
from mf_scale.embedding.summaries import Summaries, checksum_of_maps
from mf_scale.errors import InputError
from mf_scale.runtime import mapped
from mf_scale.runtime.blocks import spans
from mf_scale.runtime.shrinking import explaining_exhaustion


@explaining_exhaustion()
def concat(logs: Sequence[Transitions] | Sequence[Embedded]) -> Any:
    """Join `Transitions`, or else batches that were embedded alike.

    The episodes are numbered afresh, so two logs never share one, even if they had the same label.
    An action that a log's masks do not cover is forbidden in that log.

    Returns:
        One log of the same kind, with the transitions in the given order.

    Example:
        >>> log = mf.collect(mf.envs.make("epidemic", agents=50), n=2)
        >>> mf.concat([log, log]).episodes.tolist()
        [0, 0, 1, 1]
    """
    if (
        not isinstance(logs, list | tuple)
        or len({isinstance(each, Embedded) for each in logs}) != 1
    ):
        raise InputError("give concat a list of Transitions, or a list of embedded batches.")
    sources: Any
    sources, given = zip(*map(unpack, logs), strict=True)
    steps, episodes = _with_separate_episodes(given)
    joined = _joined(steps, [len(each.sizes) for each in sources])
    columns = mask_columns(joined.labels)
    if isinstance(logs[0], Embedded):
        masks = [_widened(a, b, columns) for a, b in zip(sources, steps, strict=True)]
        parts = [
            replace(a, allowed=b, names=a.names._replace(allowed=None))
            for a, b in zip(sources, masks, strict=True)
        ]
        return _joined_batches(parts, steps, joined)
    if all(isinstance(each.parts, list) for each in sources):
        named = [
            (f"{name} of logs[{k}]", _with_masks_for(part, each, steps[k], columns))
            for k, each in enumerate(sources)
            for name, part in each.parts
        ]
        log = Log(Store(named), joined, None)
    else:
        chunks = [
            (f"logs[{k}]", partial(Log, sources[k], each, episodes)) for k, each in enumerate(steps)
        ]
        log = join(partial(iter, chunks))
    return transitions_of(log, "policy")  # Each log's own masks have been checked.


def _with_separate_episodes(parts: Sequence[Steps]) -> tuple[list[Steps], np.ndarray | None]:
    if all(each.episode is None for each in parts):
        return list(parts), None
    renumbered, count = [], 0
    for k, each in enumerate(parts):
        if each.episode is None:
            raise InputError(f"logs[{k}] has no episodes; give them in every log or in none.")
        found, episode = np.unique(each.episode, return_inverse=True)
        renumbered.append(replace(each, episode=count + episode))
        count += len(found)
    return renumbered, np.arange(count)


def _with_masks_for(
    part: Populations, store: Store, steps: Steps, columns: np.ndarray
) -> Populations:
    part = copy(part)
    if store.allowed is not None and len(columns) > (count := store.allowed.shape[1]):
        if part.allowed is None:
            part.allowed = np.ones((len(part), count), bool)
        part.allowed, part.names = _widened(part, steps, columns), part.names._replace(allowed=None)
    return part


def _widened(part: Any, steps: Steps, columns: np.ndarray) -> np.ndarray | None:
    """Its masks, with a column for each action of the joined log."""
    own = mask_columns(steps.labels).tolist()
    places = np.array([own.index(k) if k in own else -1 for k in columns.tolist()])
    if part.allowed is None or (places >= 0).all():
        return part.allowed
    # A table keeps the flags of actions that its own log never took.
    allowed = part.allowed_of(columns) if hasattr(part, "allowed_of") else None
    if allowed is None or allowed.shape[1] != len(columns):
        allowed = np.pad(part.allowed, ((0, 0), (0, 1)))[:, places]
    # A table that has flags for only some of its actions leaves the others free.
    is_free = _lack_flags(part.schema, columns)
    return np.where(is_free & (places < 0), is_free[places >= 0].any(), allowed)


def _lack_flags(schema: Schema | None, columns: np.ndarray) -> np.ndarray:
    if schema is None or not (flagged := schema.layout.allowed_for):
        return np.zeros(len(columns), bool)
    from mf_scale.tables.steps.masks import NamedMasks  # pandas loads only for tables.

    return NamedMasks(flagged, np.zeros((1, len(flagged)), bool), None).of(columns)[0]


def _joined(parts: list[Steps], populations: list[int]) -> Steps:
    episode = None if parts[0].episode is None else np.concatenate([each.episode for each in parts])
    named = {f"logs[{k}]": each for k, each in enumerate(parts)}
    return joined_steps(named, np.cumsum([0, *populations[:-1]]), episode)


def _joined_batches(parts: Sequence[Summaries], steps: list[Steps], joined: Steps) -> Embedded:
    first, scratch = parts[0], Path(tempfile.gettempdir())
    for k, each in enumerate(parts):
        if checksum_of_maps(each.maps) != checksum_of_maps(first.maps):
            raise InputError(
                f"logs[{k}] was embedded with another scaling than logs[0]; embed it with "
                "mf.embed(data, like=logs[0])."
            )
    # A store checks and joins the contexts and masks, and needs no agents for that.
    described = Store(iter(()), [_outline(f"logs[{k}]", each) for k, each in enumerate(parts)])
    joined.require_consistent(described.allowed, binds_log=False)
    summaries = replace(
        first,
        noise=SamplingNoise.mixed([each.noise for each in parts], list(map(len, steps))),
        embeddings=_stacked([each.embeddings for each in parts], scratch),
        moments=_stacked([each.moments for each in parts], scratch),
        context=described.context,
        sizes=described.sizes,
        allowed=described.allowed,
    )
    return Embedded(summaries, joined)


def _outline(name: str, part: Summaries) -> Outline:
    return Outline(
        name, part.width, part.sizes, part.context, part.allowed, part.schema, part.names
    )


def _stacked(tables: list[Array], scratch: Path) -> Array:
    """On disk, if any of them is."""
    if len(tensors := [each for each in tables if isinstance(each, torch.Tensor)]) == len(tables):
        return torch.cat([each.to(tensors[0].device) for each in tensors])
    spool = mapped.Spool(scratch, tables[0].shape[1:], to_numpy(tables[0][:1]).dtype)
    for table in tables:
        for rows in spans(len(table), mapped.rows_per_window(table)):
            spool.append(to_numpy(mapped.read(table, rows)))
    return spool.finish()
