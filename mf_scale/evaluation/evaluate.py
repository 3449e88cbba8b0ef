"""`evaluate`: what a policy is worth."""

from typing import Any

import torch

from mf_scale.config import Config
from mf_scale.data.transitions import Transitions
from mf_scale.embedding.embedded import Embedded
from mf_scale.errors import DataWarning, InputError, warn
from mf_scale.evaluation.data import EvaluationData
from mf_scale.evaluation.offline import estimate_offline
from mf_scale.evaluation.policies import Policy, as_policy
from mf_scale.evaluation.results import Evaluation
from mf_scale.evaluation.rollouts import roll_out
from mf_scale.runtime.options import checked_gamma, checked_seed, whole_number
from mf_scale.runtime.shrinking import explaining_exhaustion


@explaining_exhaustion()
def evaluate(
    policy: Any,
    data: Any,
    *,
    gamma: float | None = None,
    baseline: Any = None,
    seed: int = 0,
    episodes: int = 100,
    device: str | torch.device = "auto",
    memory: float | str = "auto",
    progress: bool = False,
) -> Evaluation:
    """A policy's expected discounted return, with a 95% interval.

    It is taken over the first states of the log's episodes, or over all its states if there are no
    episodes or only one. A result that cannot be `trusted` says why, and warns.

    Args:
        policy: a fitted `MFFQI`, `mf.Constant(label)`, `mf.LOGGED`, or a function from m
            populations to m labels or to (m, A) probabilities of the sorted labels.
        data: `Transitions`, an embedded batch, or a Gymnasium environment to run the policy in.
        gamma: the discount. By default it is the model's, or else the simulator's.
        baseline: another policy. The result is then the paired difference, policy less baseline.
        episodes: how many to run in an environment.
    """
    policies, seed = [as_policy(policy)], checked_seed(seed)
    if baseline is not None:
        policies.append(policies[0] if baseline is policy else as_policy(baseline, "baseline"))
    gamma = _discount(gamma, policies, data)
    if isinstance(data, Transitions | Embedded):
        options = {"seed": seed, "device": device, "memory": memory, "progress": progress}
        encoding = next((each.encoding for each in policies if each.encoding), None)
        log = EvaluationData.of(data, Config.parse(options | {"gamma": gamma}), encoding)
        estimates = estimate_offline(policies, log)
    elif hasattr(data, "reset") and hasattr(data, "step"):
        episodes = whole_number("episodes", episodes, least=2)
        estimates = [roll_out(each, data, gamma, episodes, seed) for each in policies]
    else:
        raise InputError(
            f"data is a {type(data).__name__}; give mf.Transitions, the result of mf.read_table or "
            "mf.embed, or a Gymnasium environment."
        )
    first, *rest = estimates
    result = first.against(rest[0], seed) if rest else first.evaluation(seed)
    if result.doubts:
        warn(" ".join(["This evaluation cannot be trusted.", *result.doubts]), DataWarning)
    return result


def _own_discount(data: Any) -> float | None:
    """A simulator's discount. Gymnasium's wrappers do not pass attributes on."""
    return getattr(data, "gamma", getattr(getattr(data, "unwrapped", None), "gamma", None))


def _discount(gamma: float | None, policies: list[Policy], data: Any) -> float:
    models = {each.gamma for each in policies if each.gamma is not None}
    known: set[Any] = models.copy() or {_own_discount(data)}
    if gamma is None and (len(known) > 1 or None in known):
        cause = "the two models differ in it" if models else "only a model brings its own"
        raise InputError(f"gamma is needed, as {cause}; give the discount, such as gamma=0.9.")
    return checked_gamma(known.pop() if gamma is None else gamma)
