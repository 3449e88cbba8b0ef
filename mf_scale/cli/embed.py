"""`mf-scale embed` and `mf-scale concat`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import mf_scale as mf
from mf_scale.cli import flags
from mf_scale.cli.launch import launched
from mf_scale.cli.table_flags import TableFlags, read_transitions


@dataclass(frozen=True)
class _EmbedFlags:
    """The flags that are passed to `mf.embed` under the same names."""

    features: flags.Features = "auto"
    inner: flags.Inner = "auto"
    device: flags.Device = "auto"
    dtype: flags.Dtype = "auto"
    memory: flags.Memory = "auto"
    seed: flags.Seed = 0
    checkpoint: flags.Checkpoint = None


def embed(
    data: Annotated[
        Path, Argument(help="A table, an .npz file, or a folder of either or of .npy files.")
    ],
    out: Annotated[Path, Option(help="Where to save the embedded batch.")],
    options: _EmbedFlags,
    output: flags.Output,
    table: TableFlags,
    like: Annotated[Path | None, Option(help="A batch or a policy whose features to use.")] = None,
) -> None:
    """Embed a log once, so that fits on the result never read an agent."""
    from mf_scale.embedding.embedded import unpack
    from mf_scale.embedding.summaries import Summaries

    with launched(options.device, options.checkpoint) as is_leader:
        flags.require_new_file(out, data, table.steps, like)
        log = read_transitions(data, table, options.memory)
        batch = mf.embed(
            log, **vars(options), like=like and mf.load(like), out=out, progress=output.progress
        )
    if not is_leader:
        return
    summaries, _ = unpack(batch)
    assert isinstance(summaries, Summaries)
    n, agents, features = len(batch), int(summaries.sizes.sum()), summaries.embedder.features
    result = {"out": str(out), "transitions": n, "agent_states": agents, "features": features}
    output.show(result, f"Embedded {n:,} transitions of {agents:,} agent states into {out}.")


def concat(
    batches: Annotated[list[Path], Argument(help="Batches that were embedded alike.")],
    out: Annotated[Path, Option(help="Where to save the joined batch.")],
) -> None:
    """Join embedded batches, and keep their episodes apart."""
    flags.require_new_file(out, *batches)
    batch = mf.concat([mf.load(each) for each in batches])
    batch.save(out)
    print(f"Joined {len(batch):,} transitions into {out}.")
