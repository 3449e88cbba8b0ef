"""`mf-scale predict`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import mf_scale as mf
from mf_scale.cli import flags
from mf_scale.runtime.progress import Progress


def predict(
    model: Annotated[Path, Argument(help="A policy saved by fit.")],
    data: Annotated[Path, Argument(help="An .npz file or folder with states, or one .npy file.")],
    out: Annotated[
        Path | None, Option(help="Write an .npz file or folder instead of printing.")
    ] = None,
    progress: flags.ShowProgress = True,
    as_json: flags.Json = False,
) -> None:
    """Print the best action for each population, one per line."""
    import numpy as np

    from mf_scale.data.numpy_files import require_destination, write_arrays
    from mf_scale.data.readers import read_populations

    if out is not None:
        require_destination(out)
        flags.require_distinct(out, model, data)
    policy = mf.load(model)
    if not isinstance(policy, mf.MFFQI):
        raise mf.InputError(
            f"{model} holds {type(policy).__name__}, not MFFQI; give a policy saved by fit."
        )
    with Progress(progress).stage("predict") as advance:
        choices = [policy._choose(shard, advance) for shard in read_populations(data)]
    actions, q_values = map(np.concatenate, zip(*choices, strict=True))
    arrays = {"actions": actions, "q_values": q_values, "labels": policy.actions_}
    if out is not None:
        write_arrays(out, arrays)
    if as_json:
        flags.print_json({name: array.tolist() for name, array in arrays.items()})
    elif out is None:
        print("\n".join(_on_one_line(label) for label in actions.tolist()))


def _on_one_line(label: object) -> str:
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in str(label))
