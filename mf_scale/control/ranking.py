"""The agents in the order in which they should be served, with the reasons."""

import numpy as np
import torch
from torch import Tensor

from mf_scale.control.policy import AgentPolicy
from mf_scale.data.agents import read_states
from mf_scale.data.arrays import to_floats
from mf_scale.data.populations import Populations
from mf_scale.errors import InputError
from mf_scale.runtime.devices import CPU


@torch.inference_mode()
@torch.autocast("cpu", enabled=False)
def ranking(
    policy: AgentPolicy, population: Populations, device: str | torch.device
) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Columns with a row for each agent of one population, and the order of those rows."""
    if (own := policy.effects) is None:
        raise InputError(
            "this model does not know each agent's own effect; fit it again, on a log with a reward "
            "for each agent."
        )
    logits = policy.logits(population, device)
    ((rows, cap, shares),) = policy.caps(population)
    charged = cap.exactly(logits[None], shares[None], policy.bisections)[0]
    others = charged.clone()
    others[own.reference] = -torch.inf
    best = others.argmax(0, keepdim=True)

    def of_best(table: Tensor) -> Tensor:
        return table.expand_as(logits).gather(0, best)[0]

    def gain(table: Tensor) -> Tensor:
        return of_best(table - table[own.reference])

    states = to_floats(read_states(population, rows)[1])
    direct, variance = of_best(own(states).T), of_best(own.variances(states).T)
    on_others, *halves = map(gain, _on_others(policy, population))
    if halves:
        variance = variance + sum((each - on_others).square() for each in halves) / len(halves)
    is_open = torch.ones_like(best[0]).bool() if cap.barred is None else ~of_best(cap.barred)
    # Whoever gains most for each unit of cost is the last to lose the action as the price rises.
    # One who costs nothing or less comes first if served at the present price, and otherwise last.
    priority = gain(charged) / gain(cap.costs).clamp_min(1e-12)
    scale = policy.units.scale
    columns = {
        "chance": of_best(charged.softmax(0)),
        "effect": scale * (direct + on_others),
        "error": scale * variance.sqrt(),
        "direct": scale * direct,
        "on_others": scale * on_others,
        "cost": of_best(cap.costs),
    }
    order = priority.where(is_open, -torch.inf).argsort(descending=True, stable=True)
    named = {name: column.numpy() for name, column in columns.items()}
    return {"action": policy.labels[best[0].numpy()]} | named, order.numpy()


def _on_others(policy: AgentPolicy, population: Populations) -> Tensor:
    """(models, A, N), for the fitted model and then for any of the log's halves."""
    planned, actions = policy.planned, len(policy.labels)
    if planned is None or planned.on_others is None:
        return policy.features.centre.new_zeros(1, actions, 1)
    outline = planned.planner.outline(policy.means(population, CPU))
    weights = torch.tensordot(outline, planned.on_others, 1).flatten(1, 2)
    return policy.applied(policy.features, weights, population, CPU).unflatten(0, (-1, actions))
