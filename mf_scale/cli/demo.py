"""`mf-scale demo`."""

from functools import partial
from typing import Annotated, Any

from typer import Argument, Option

import mf_scale as mf
from mf_scale.cli import flags
from mf_scale.runtime.options import one_of
from mf_scale.runtime.progress import Progress

_AGENTS = {"heating": 400, "herding": 4000}
_EXPLORE = 0.2


def demo(
    problem: Annotated[
        str, Argument(help="heating, whose actions work late, or herding, from a random log.")
    ] = "heating",
    n: flags.Count = 2500,
    agents: Annotated[
        int | None, Option(help="Agents seen in each population: 400, or 4,000 for herding.")
    ] = None,
    backup: flags.Backup = "auto",
    solver: flags.Solver = "auto",
    backend: flags.Backend = "auto",
    device: flags.Device = "auto",
    seed: flags.Seed = 0,
    *,
    output: flags.Output,
) -> None:
    """Simulate a log, learn a controller, and compare it with the known optimum."""
    env, stages = mf.envs.make(one_of("the problem", problem, _AGENTS)), Progress(output.progress)
    agents, has_operator = _AGENTS[problem] if agents is None else agents, problem == "heating"
    options: Any = {"backup": backup, "solver": solver, "backend": backend, "device": device}
    model = mf.MFFQI(env.gamma, **options, seed=seed, progress=stages.show)
    with stages.stage("simulate"):
        sample = partial(_from_table, env) if has_operator else partial(env.sample, device=device)
        data = sample(n, agents, seed)
    summary = model.fit(data).summary()
    stages.seconds |= summary["seconds"]
    with stages.stage("evaluate"):
        runs = {"agents": min(agents, 1000), "seed": seed}
        value = {"optimum": env.optimal_value(), "learned": env.value(model, **runs)}
        if has_operator:
            value["without_history"] = env.value(model.predict, **runs)
            value["operator"] = env.operator_value(explore=_EXPLORE, seed=seed)
            value["operators_rule"] = env.operator_value(explore=0, seed=seed)
        actions = enumerate(env.action_names)
        value["best_constant"], name = max((env.value(k, seed=seed), name) for k, name in actions)
    rival = value["operator" if has_operator else "best_constant"]
    result = {
        "problem": problem,
        "transitions": len(data),
        "agent_states": summary["data"]["agent_states"],
        "value": value,
        "best_constant_action": name,
        "gap_closed": (value["learned"] - rival) / (value["optimum"] - rival),
        "engine": summary["engine"],
        "iteration": summary["iteration"],
        "seconds": stages.seconds,
    }
    output.show(result, _report(result))


def _from_table(env: Any, n: int, agents: int, seed: int) -> Any:
    """The operator's log, written as a table with a row for each home and hour, and read back."""
    import pandas as pd

    log = env.sample_trajectories(n, agents, seed, explore=_EXPLORE)
    steps = pd.DataFrame({"district": log.episodes, "action": log.actions, "comfort": log.rewards})
    steps["hour"] = steps.groupby("district").cumcount()
    table = steps.loc[steps.index.repeat(agents)].assign(temperature=log.states.values[:, 0])
    return mf.read_table(
        table,
        episode="district",
        step="hour",
        state="temperature",
        action="action",
        reward="comfort",
    )


def _report(result: dict[str, Any]) -> str:
    value, engine, iteration = result["value"], result["engine"], result["iteration"]
    rival = "operator" if "operator" in value else "best constant action"
    rows = {
        "optimum": ("optimum", ""),
        "learned": (
            "learned controller",
            f"closes {result['gap_closed']:.1%} of the {rival}'s gap",
        ),
        "without_history": ("without its history", ""),
        "operator": ("operator", f"a thermostat, with {_EXPLORE:.0%} of its actions at random"),
        "operators_rule": ("the thermostat alone", ""),
        "best_constant": ("best constant action", result["best_constant_action"]),
    }
    lines = "\n".join(f"  {rows[k][0]:22}{v:.3f}   {rows[k][1]}".rstrip() for k, v in value.items())
    times = ", ".join(f"{stage} {seconds:.1f} s" for stage, seconds in result["seconds"].items())
    return f"""\
{result["problem"].title()}: {result["transitions"]:,} transitions, {result["agent_states"]:,} \
agent states

{lines}

Path: {engine["embedding"]} embedding, {engine["solver"]} solver, {engine["backend"]} products \
in {engine["dtype"]} on {engine["device"]}; {iteration["steps"]} steps, {iteration["stopped"]}
Time: {times}"""
