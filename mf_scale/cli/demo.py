"""`mf-scale demo`."""

from typing import Any

import mf_scale as mf
from mf_scale.cli import flags
from mf_scale.runtime.progress import Progress


def demo(
    n: flags.Count = 2500,
    agents: flags.Agents = 4000,
    solver: flags.Solver = "auto",
    backend: flags.Backend = "auto",
    device: flags.Device = "auto",
    seed: flags.Seed = 0,
    *,
    output: flags.Output,
) -> None:
    """Simulate a herding problem, learn a policy, and compare it with the known optimum."""
    env, stages = mf.envs.make("herding"), Progress(output.progress)
    model = mf.MFFQI(
        env.gamma, solver=solver, backend=backend, device=device, seed=seed, progress=stages.show
    )
    with stages.stage("simulate"):
        data = env.sample(n, agents, seed, device)
    summary = model.fit(data).summary()
    stages.seconds |= summary["seconds"]
    with stages.stage("evaluate"):
        optimum = env.optimal_value()
        learned = env.value(model, agents=min(agents, 1000), seed=seed)
        actions = enumerate(env.action_names)
        constant, name = max((env.value(action, seed=seed), name) for action, name in actions)
    result = {
        "transitions": n,
        "agent_states": summary["data"]["agent_states"],
        "value": {"optimum": optimum, "learned": learned, "best_constant": constant},
        "best_constant_action": name,
        "gap_closed": (learned - constant) / (optimum - constant),
        "engine": summary["engine"],
        "iteration": summary["iteration"],
        "seconds": stages.seconds,
    }
    output.show(result, _report(result))


def _report(result: dict[str, Any]) -> str:
    value, engine, iteration = result["value"], result["engine"], result["iteration"]
    times = ", ".join(f"{stage} {seconds:.1f} s" for stage, seconds in result["seconds"].items())
    return f"""\
Herding: {result["transitions"]:,} transitions, {result["agent_states"]:,} agent states

  optimum               {value["optimum"]:.3f}
  learned policy        {value["learned"]:.3f}   closes {result["gap_closed"]:.1%} of the gap
  best constant action  {value["best_constant"]:.3f}   {result["best_constant_action"]}

Path: {engine["embedding"]} embedding, {engine["solver"]} solver, {engine["backend"]} products \
in {engine["dtype"]} on {engine["device"]}; {iteration["steps"]} steps, {iteration["stopped"]}
Time: {times}"""
