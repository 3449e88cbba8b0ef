"""Plain-word warnings about a log of agents' own actions, and about the rule that was fitted."""

import numpy as np

from mf_scale.control.behaviour import LEAST_LOGGED, Variation
from mf_scale.control.model import FEWEST_STEPS
from mf_scale.control.policy import AgentPolicy
from mf_scale.control.stages import Fitted
from mf_scale.data.agents import AgentTransitions

_MOST_UNCONFIRMED, _FEWEST_AGENTS, _LEAST_OVERLAP = 0.3, 50, 0.05


def doubts(fitted: Fitted, data: AgentTransitions) -> list[str]:
    found = [_of_rare_actions(fitted.counts, data.labels)]
    if data.next_states is None:
        found += [_of_overlap(fitted.policy), _of_sites(fitted.policy)]
    if data.next_states is not None or len(data) >= FEWEST_STEPS:  # It is not a plain trial.
        found += [_of_variation(fitted.variation), _of_gain(fitted.policy), _of_size(data)]
    return [doubt for doubt in found if doubt]


def _of_overlap(policy: AgentPolicy) -> str | None:
    if policy.effects is None or policy.effects.overlap >= _LEAST_OVERLAP:
        return None
    return (
        "Agents who are alike hardly ever got different actions, so their effects are guesses. Log "
        "some actions at random, and leave out any column that was recorded after the action."
    )


def _of_sites(policy: AgentPolicy) -> str | None:
    if not (policy.effects and policy.planned and policy.planned.planner.model.is_coupled):
        return None
    return (
        "Rewards differ between the trial's populations with who got what there, and the policy takes "
        "that for an effect on others. It is one only if their shares were set at random. Otherwise, "
        "give the trial as one population, with its propensities or with the site as a column."
    )


def _of_variation(variation: Variation) -> str | None:
    if not variation.has_shares:
        return (
            "The logging rule hardly varied between steps, so the log may not show what one agent's "
            "action does to the others. Where it does not, the policy is selfish: it gives each agent "
            f"what is best for that agent. Log {FEWEST_STEPS} or more steps at which you vary at random "
            "both the share of agents who get each action, and which kinds of agents do."
        )
    if not variation.has_targeting:
        return (
            "The logging rule varied how many agents got each action, but not which ones. The policy "
            "may be poor if it matters to the others who acts. Log steps at which you favour different "
            "kinds of agents at random."
        )
    return None


def _of_gain(policy: AgentPolicy) -> str | None:
    own, *halves = policy.planned.gains if policy.planned else [0.0]
    if own <= 0 or min(halves, default=own) >= (1 - _MOST_UNCONFIRMED) * own:
        return None
    return (
        f"The policy may be poor: half of the log confirms only {max(min(halves) / own, 0):.0%} of its "
        "estimated gain over the logging rule. Log more steps, best of all some in which this policy acts."
    )


def _of_size(data: AgentTransitions) -> str | None:
    if (agents := round(np.median(data.states.sizes))) >= _FEWEST_AGENTS:
        return None
    return (
        f"Too few agents: with about {agents} per step, chance hides their effects on each other, so the "
        "policy may be poor. Observe more agents."
    )


def _of_rare_actions(counts: np.ndarray, labels: np.ndarray) -> str | None:
    if counts.min() >= LEAST_LOGGED:
        return None
    return (
        f"Barely logged: action {labels[counts.argmin()].item()!r} ({counts.min()} of {counts.sum():,} "
        "rows). The policy may misjudge it. Log it more often."
    )
