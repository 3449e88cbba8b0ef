"""`mf-scale embed`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import mf_scale as mf
from mf_scale.cli import flags
from mf_scale.cli.launch import launched
from mf_scale.cli.table_flags import TableFlags, read_transitions, with_table_flags
from mf_scale.storage.files import require_writable


@with_table_flags
def embed(
    data: Annotated[
        Path, Argument(help="A table, an .npz file, or a folder of either or of .npy files.")
    ],
    out: Annotated[Path, Option(help="Where to save the embedded batch.")],
    features: flags.Features = "auto",
    inner: flags.Inner = "auto",
    device: flags.Device = "auto",
    dtype: flags.Dtype = "auto",
    memory: flags.Memory = "auto",
    seed: flags.Seed = 0,
    checkpoint: flags.Checkpoint = None,
    progress: flags.ShowProgress = True,
    as_json: flags.Json = False,
    *,
    table: TableFlags,
) -> None:
    """Embed a log once, so that fits on the result never read an agent."""
    from mf_scale.embedding.embedded import unpack
    from mf_scale.embedding.summaries import Summaries

    with launched(device, checkpoint) as is_leader:
        require_writable(out)
        flags.require_distinct(out, data, table.steps)
        batch = mf.embed(
            read_transitions(data, table, memory),
            features=flags.value(features),
            inner=flags.kernel(inner),
            seed=seed,
            device=device,
            dtype=dtype,
            memory=memory,
            out=out,
            checkpoint=checkpoint,
            progress=progress,
        )
    if not is_leader:
        return
    summaries, _ = unpack(batch)
    assert isinstance(summaries, Summaries)
    agents, length = int(summaries.sizes.sum()), summaries.embedder.features
    if as_json:
        flags.print_json(
            {"out": str(out), "transitions": len(batch), "agent_states": agents, "features": length}
        )
    else:
        print(f"Embedded {len(batch):,} transitions of {agents:,} agent states into {out}.")
