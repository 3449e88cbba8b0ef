"""`mf-scale simulate`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import mf_scale as mf
from mf_scale.cli import flags
from mf_scale.runtime.progress import Progress


def simulate(
    out: Annotated[Path, Option(help="An .npz file, or a new folder for .npy files.")],
    env: Annotated[str, Argument(help="The simulator.")] = "herding",
    n: flags.Count = 2000,
    agents: flags.Agents = 500,
    seed: flags.Seed = 0,
    progress: flags.ShowProgress = True,
    as_json: flags.Json = False,
) -> None:
    """Log transitions from a built-in simulator, under random actions."""
    from mf_scale.data.arrays import to_numpy
    from mf_scale.data.readers import require_destination, write_arrays

    simulator = mf.envs.make(env)
    require_destination(out)
    with Progress(progress).stage("simulate"):
        data = simulator.sample(n, agents, seed)
        arrays = {"actions": data.actions, "rewards": data.rewards}
        for name, populations in (("states", data.states), ("next_states", data.next_states)):
            arrays[name] = to_numpy(populations.values).reshape(n, agents, -1)
        write_arrays(out, arrays)
    if as_json:
        flags.print_json(
            {"out": str(out), "transitions": n, "agents": agents, "gamma": simulator.gamma}
        )
    else:
        print(f"Wrote {n:,} transitions of {agents:,} agents to {out}; gamma is {simulator.gamma}.")
