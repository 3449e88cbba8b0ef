"""`mf-scale embed`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import mf_scale as mf
from mf_scale.cli import flags
from mf_scale.runtime.files import require_writable


def embed(
    data: Annotated[Path, Argument(help="An .npz file, or a folder of .npy files or of shards.")],
    out: Annotated[Path, Option(help="Where to save the embedded batch.")],
    features: flags.Features = "auto",
    inner: flags.Inner = "auto",
    device: flags.Device = "auto",
    dtype: flags.Dtype = "auto",
    memory: flags.Memory = "auto",
    seed: flags.Seed = 0,
    progress: flags.ShowProgress = True,
    as_json: flags.Json = False,
) -> None:
    """Embed a log once, so that fits on the result never read an agent."""
    require_writable(out)
    flags.require_distinct(out, data)
    batch = mf.embed(
        mf.Transitions.from_chunks(data),
        features=flags.value(features),
        inner=flags.kernel(inner),
        seed=seed,
        device=device,
        dtype=dtype,
        memory=memory,
        out=out,
        progress=progress,
    )
    agents, length = int(batch._vectors.sizes.sum()), batch._vectors.embedder.features
    if as_json:
        flags.print_json(
            {"out": str(out), "transitions": len(batch), "agent_states": agents, "features": length}
        )
    else:
        print(f"Embedded {len(batch):,} transitions of {agents:,} agent states into {out}.")
