"""Plain-word warnings about a log of agents' own actions, and about the rule that was learned."""

import numpy as np
import torch

from mf_scale.control.behaviour import are_rare
from mf_scale.control.features import AgentFeatures
from mf_scale.control.planning import Planned
from mf_scale.data.agents import AgentRows
from mf_scale.data.arrays import to_floats
from mf_scale.ridge.algebra import by_action
from mf_scale.ridge.evidence import BlockRidge

_MOST_UNCONFIRMED, _MOST_EXPLAINED_LEAVING, _LEAST_LOGGED, _FEWEST_AGENTS = 0.3, 0.02, 100, 50


def doubts(
    planned: Planned, features: AgentFeatures, sample: AgentRows, labels: np.ndarray
) -> list[str]:
    found = [
        _of_variation(planned),
        _of_gain(planned),
        _of_leaving(features, sample, len(labels)),
        _of_size(planned),
        _of_rare_actions(sample, labels),
    ]
    return [doubt for doubt in found if doubt]


def _of_variation(planned: Planned) -> str | None:
    if not planned.variation.has_shares:
        return (
            "The logging rule hardly varied between steps, so the log cannot show what one agent's "
            "action does to the others. The policy stays close to that rule. Log steps at which you "
            "vary at random both the share of agents who get each action, and which kinds of agents do."
        )
    if not planned.variation.has_targeting:
        return (
            "The logging rule varied how many agents got each action, but not which ones. The policy "
            "may be poor if it matters to the others who acts. Log steps at which you favour different "
            "kinds of agents at random."
        )
    return None


def _of_gain(planned: Planned) -> str | None:
    own, *halves = planned.gains
    if not planned.variation.has_shares or own <= 0 or min(halves) >= (1 - _MOST_UNCONFIRMED) * own:
        return None
    return (
        f"The policy may be poor: half of the log confirms only {max(min(halves) / own, 0):.0%} of its "
        "estimated gain over the logging rule. Log more steps, best of all some in which this policy acts."
    )


def _of_leaving(features: AgentFeatures, sample: AgentRows, actions: int) -> str | None:
    if sample.stays.mean() > 0.99:
        return None
    own = features(to_floats(sample.states))
    stays = torch.from_numpy(sample.stays).double()
    taken = torch.nn.functional.one_hot(torch.from_numpy(sample.actions), actions).double()
    fit = BlockRidge.fit(
        [own, by_action(own[:, features.smoothest(0)], taken)], (stays - stays.mean())[:, None]
    )
    if fit.left_out_variances[0] > (1 - _MOST_EXPLAINED_LEAVING) * stays.var():
        return None
    return (
        "Which agents leave depends on their state or action, but the fit assumes that it does not. If "
        "leaving matters, keep such agents in the log, with a column that says they are gone."
    )


def _of_size(planned: Planned) -> str | None:
    if (agents := round(planned.planner.noise**-2)) >= _FEWEST_AGENTS:
        return None
    return (
        f"Too few agents: with about {agents} per step, chance hides their effects on each other, so the "
        "policy may be poor. Observe more agents."
    )


def _of_rare_actions(sample: AgentRows, labels: np.ndarray) -> str | None:
    counts = np.bincount(sample.actions, minlength=len(labels))
    if counts.min() >= _LEAST_LOGGED and not are_rare(counts).any():
        return None
    return (
        f"Barely logged: action {labels[counts.argmin()].item()!r} ({counts.min()} of {counts.sum():,} "
        "sampled agents). The policy may misjudge it. Log it more often."
    )
