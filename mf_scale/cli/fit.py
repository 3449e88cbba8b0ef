"""`mf-scale fit`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import mf_scale as mf
from mf_scale.cli import flags
from mf_scale.cli.launch import launched
from mf_scale.cli.table_flags import TableFlags, read_batch, with_table_flags
from mf_scale.runtime.options import checked_gamma
from mf_scale.storage.files import require_writable


@with_table_flags
def fit(
    data: Annotated[
        Path,
        Argument(
            help="A table, an .npz file, a folder of either or of .npy files, or an embedded batch."
        ),
    ],
    gamma: Annotated[float, Option(help="The discount, at least 0 and below 1.")],
    out: Annotated[Path, Option(help="Where to save the policy.")],
    variant: Annotated[
        str, Option(help="default, paper for Algorithm 1 as published, or deep_sets.")
    ] = "default",
    features: flags.Features = "auto",
    inner: flags.Inner = "auto",
    view: Annotated[str, Option(help="auto, moments, denoised or raw.")] = "auto",
    outer: Annotated[str, Option(help="The kernel on that view, as for --inner.")] = "auto",
    rank: Annotated[
        str, Option(help="Directions of the embedding kept, or none for all.")
    ] = "auto",
    ridge: Annotated[str, Option(help="The ridge penalty, lambda.")] = "auto",
    pessimism: Annotated[str, Option(help="The penalty on uncertain actions; 0 is none.")] = "auto",
    iterations: Annotated[str, Option(help="Take exactly this many steps.")] = "auto",
    tol: Annotated[str, Option(help="The error allowed in Q, over its spread.")] = "auto",
    initial_q: Annotated[str, Option(help="Q_0: a number, or one per action.")] = "auto",
    q_bounds: Annotated[str, Option(help="LOW,HIGH; either may be none.")] = "auto",
    solver: flags.Solver = "auto",
    centers: Annotated[str, Option(help="How many centres nystrom takes.")] = "auto",
    backend: flags.Backend = "auto",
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
    """Learn a policy from logged transitions and save it."""
    checked_gamma(gamma)
    model = mf.MFFQI(
        gamma,
        variant=variant,
        features=flags.value(features),
        inner=flags.kernel(inner),
        view=view,
        outer=flags.kernel(outer),
        rank=flags.value(rank),
        ridge=flags.value(ridge),
        pessimism=flags.value(pessimism),
        iterations=flags.value(iterations),
        tol=flags.value(tol),
        initial_q=flags.values(initial_q),
        q_bounds=flags.values(q_bounds),
        solver=solver,
        centers=flags.value(centers),
        backend=backend,
        device=device,
        dtype=dtype,
        memory=memory,
        seed=seed,
        progress=progress,
    )
    with launched(device, checkpoint) as is_leader:
        if is_leader:
            require_writable(out)
            flags.require_distinct(out, data, table.steps)
        model.fit(read_batch(data, table, memory), checkpoint=checkpoint)
        if not is_leader:
            return
        model.save(out)
    if as_json:
        flags.print_json(model.summary())
    else:
        print(f"{model.summary()}\nSaved the policy to {out}.")
