"""`evaluate`: what a policy is worth."""

from typing import Any

import torch

from mf_scale.data.agents import AgentTransitions
from mf_scale.data.transitions import Transitions
from mf_scale.embedding.embedded import Embedded
from mf_scale.envs.environment import Environment
from mf_scale.errors import DataWarning, InputError, warn
from mf_scale.evaluation.agents.evaluate import evaluate_agents, log_for
from mf_scale.evaluation.offline import estimate_offline, prepared
from mf_scale.evaluation.policies import Policy, as_policy
from mf_scale.evaluation.results import Evaluation
from mf_scale.evaluation.rollouts import roll_out
from mf_scale.runtime.options import checked_gamma, checked_horizon, checked_seed, whole_number
from mf_scale.runtime.shrinking import explaining_exhaustion


@explaining_exhaustion()
def evaluate(
    policy: Any,
    data: Any,
    *,
    gamma: float | None = None,
    horizon: int | None = None,
    baseline: Any = None,
    outliers: str | None = None,
    leaving: float | str | None = None,
    seed: int = 0,
    episodes: int = 100,
    device: str | torch.device = "auto",
    memory: float | str = "auto",
    progress: bool = False,
) -> Evaluation:
    """Estimate a policy's expected discounted return, with a 95% interval.

    It is taken over the first states of the log's episodes, or over all its states if there are no
    episodes or only one. A result that cannot be `trusted` says why, and warns.

    Args:
        policy: a fitted model, `mf.Constant(label)`, `mf.LOGGED`, or a function from m
            populations to m labels or to (m, A) probabilities of the sorted labels. For levers,
            a constant is a row of numbers, and a function gives m rows. Where each agent has its
            own action, a function gets one population's agents, as a DataFrame if the columns have
            names, and gives a label or a row of probabilities for each.
        data: `Transitions`, `AgentTransitions`, an embedded batch, or a Gymnasium environment to run
            the policy in.
        gamma: the discount. By default it is the model's, or else the simulator's. A log without
            next states needs none.
        horizon: count only this many steps. Its default is found likewise.
        baseline: another policy. The result is then the paired difference, policy less baseline.
        outliers: as for `MFFQI`. By default it is the model's, or else "refuse".
        leaving: as for `MeanFieldControl`, on its kind of log. By default it is the model's, or "auto".
        episodes: how many to run in an environment.

    Returns:
        The value and its interval, with any doubts.

    Example:
        >>> env = mf.envs.make("herding", agents=50, gamma=0.5)  # Action 1 always pushes down.
        >>> gain = mf.evaluate(mf.Constant(0), env, baseline=mf.Constant(1), episodes=20)
        >>> gain.trusted, gain.low > 0
        (True, True)
    """
    policies, seed = [as_policy(policy)], checked_seed(seed)
    if baseline is not None:
        policies.append(policies[0] if baseline is policy else as_policy(baseline, "baseline"))
    gamma, horizon = discounting(policies, data, gamma, horizon)
    require_no_leaving(leaving, data)
    if isinstance(data, AgentTransitions):
        agents = log_for(policies, data, gamma, outliers, leaving, seed)
        return _warning_of_doubts(evaluate_agents(policies, agents))
    if isinstance(data, Transitions | Embedded):
        options = {"seed": seed, "device": device, "memory": memory, "progress": progress}
        log = prepared(policies, data, gamma=gamma, horizon=horizon, outliers=outliers, **options)
        estimates = estimate_offline(policies, log)
    elif hasattr(data, "reset") and hasattr(data, "step"):
        episodes = whole_number("episodes", episodes, least=2)
        estimates = [roll_out(each, data, gamma, horizon, episodes, seed) for each in policies]
    else:
        raise InputError(
            f"data is a {type(data).__name__}; give mf.Transitions, the result of mf.read_table or "
            "mf.embed, or a Gymnasium environment."
        )
    first, *rest = estimates
    return _warning_of_doubts(first.against(rest[0], seed) if rest else first.evaluation(seed))


def discounting(
    policies: list[Policy], data: Any, gamma: float | None, horizon: int | None
) -> tuple[float, int | None]:
    """The gamma and horizon of an evaluation."""
    if isinstance(data, AgentTransitions) and data.next_states is None:
        return 0.0, None
    if isinstance(data, AgentTransitions) and horizon is not None:
        raise InputError("a per-agent log is evaluated without a horizon; leave it out.")
    horizon = checked_horizon(_agreed("horizon", horizon, policies, data))
    if (gamma := _agreed("gamma", gamma, policies, data)) is None:
        raise InputError(
            "gamma is needed, as only a model brings its own; give the discount, such as gamma=0.9."
        )
    return checked_gamma(gamma, horizon), horizon


def require_no_leaving(leaving: Any, data: Any) -> None:
    if leaving is not None and not isinstance(data, AgentTransitions):
        raise InputError("leaving applies only to a log of each agent's own actions; leave it out.")


def _warning_of_doubts(result: Evaluation) -> Evaluation:
    if result.doubts:
        warn(" ".join(["This evaluation cannot be trusted.", *result.doubts]), DataWarning)
    return result


def _agreed(name: str, given: Any, policies: list[Policy], data: Any) -> Any:
    """The given option, or else the models', or else a built-in simulator's."""
    known = {getattr(each, name) for each in policies} - {None}
    if given is not None:
        return given
    if len(known) > 1:
        raise InputError(
            f"{name} is needed, as the two models differ in it; give one, such as {name}={min(known)}."
        )
    inner = getattr(data, "unwrapped", None)  # Gymnasium's wrappers do not pass attributes on.
    if name == "horizon" and not isinstance(inner, Environment):
        data = inner = None  # Other environments use that word for their time limit.
    return known.pop() if known else getattr(data, name, getattr(inner, name, None))
