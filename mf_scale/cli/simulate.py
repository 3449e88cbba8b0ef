"""`mf-scale simulate`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import mf_scale as mf
from mf_scale.cli import flags
from mf_scale.runtime.progress import Progress

_NAMES = (
    "herding, epidemic, polarisation, economy, heating, air_conditioners, beach, charging or "
    "contagion."
)


def simulate(
    out: Annotated[Path, Option(help="An .npz file, or a new folder for .npy files.")],
    env: Annotated[str, Argument(help=_NAMES)] = "herding",
    n: flags.Count = 2000,
    agents: flags.Agents = 500,
    explore: Annotated[
        float | None,
        Option(help="Log the operator's trajectories, with this share of random actions."),
    ] = None,
    seed: flags.Seed = 0,
    *,
    output: flags.Output,
) -> None:
    """Log transitions from a built-in simulator, by default under random actions."""
    from mf_scale.data.arrays import to_numpy
    from mf_scale.data.numpy_files import require_destination, write_arrays

    simulator = mf.envs.make(env)
    if simulator.horizon:
        raise mf.InputError(f"{env} has masks and a deadline; log it with mf.envs.make in Python.")
    if explore is not None and not hasattr(simulator, "operator_value"):
        raise mf.InputError(f"no good operator is known for {env}; leave out --explore.")
    require_destination(out)
    with Progress(output.progress).stage("simulate"):
        if explore is None:
            data = simulator.sample(n, agents, seed)
        else:
            data = simulator.sample_trajectories(n, agents, seed, explore=explore)
        arrays = {"actions": data.actions, "rewards": data.rewards}
        if isinstance(data, mf.AgentTransitions):
            arrays = {name: each.reshape(n, agents) for name, each in arrays.items()}
        if data.episodes is not None:
            arrays["episodes"] = data.episodes
        for name, populations in (("states", data.states), ("next_states", data.next_states)):
            arrays[name] = to_numpy(populations.values).reshape(n, agents, -1)
        write_arrays(out, arrays)
    result = {"out": str(out), "transitions": n, "agents": agents, "gamma": simulator.gamma}
    text = f"Wrote {n:,} transitions of {agents:,} agents to {out}; gamma is {simulator.gamma}."
    output.show(result, text)
