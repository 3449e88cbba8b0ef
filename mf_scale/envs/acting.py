"""Choosing an action in an environment: by a label, or by a number for each of its levers."""

from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from mf_scale.control.policy import AgentPolicy
from mf_scale.data.arrays import as_numbers, to_numpy
from mf_scale.data.labels import plain_action
from mf_scale.data.spaces import ranges_of, to_action, to_row
from mf_scale.errors import InputError


class Visit(NamedTuple):
    """One observed population and what followed it. The last of an episode has no action."""

    episode: int
    agents: np.ndarray
    context: np.ndarray | None
    context_names: tuple[str, ...]
    mask: np.ndarray | None
    age: int
    action: Any = None
    reward: float = np.nan
    terminated: bool = False


def has_levers(env: Any) -> bool:
    space = getattr(env, "action_space", None)
    return isinstance(space, spaces.Box | spaces.MultiDiscrete | spaces.Tuple)


def as_mask(given: Any, env: Any) -> np.ndarray | None:
    if given is None:
        return None
    if isinstance(given, tuple):  # As Gymnasium has it, with None for a Box.
        given = to_row([each for each in given if each is not None])
    mask = to_numpy(as_numbers('info["action_mask"]', given)).reshape(-1) != 0
    if len(mask) != (count := len(_masked_levels(env))):
        kind = "values of the discrete levers" if has_levers(env) else "actions"
        raise InputError(
            f'info["action_mask"] has {len(mask)} flags; give one for each of the {count} {kind}.'
        )
    return mask


def flags_for(wanted: Any, mask: np.ndarray, env: Any) -> np.ndarray:
    """The mask's flags for some pairs of a lever and a value."""
    flags = dict(zip(_masked_levels(env), mask, strict=True))
    return np.array([flags.get(tuple(each), True) for each in wanted])


def _masked_levels(env: Any) -> list[tuple[int, int]]:
    if not has_levers(env):
        return [(0, action) for action in actions_of(env).tolist()]
    return [
        (lever, value)
        for lever, (low, high, is_dial) in enumerate(ranges_of(env.action_space))
        for value in (() if is_dial else range(int(low), int(high) + 1))
    ]


def stepper(policy: Any) -> Any:
    """What to call at each step of new episodes: a model's controller, or else any `predict`."""
    if hasattr(type(policy), "controller"):  # A wrapper that forwards attributes is not the model.
        return policy.controller().step
    return getattr(policy, "predict", policy)


def act(
    policy: Any, step: Any, visit: Visit, env: Any, rng: np.random.Generator, left: int | None
) -> tuple[Any, Any]:
    """The action as it is logged, and as the environment takes it.

    `step` is the policy's `stepper` for this episode, and `left` counts down to a deadline.
    """
    if visit.mask is not None and not visit.mask.any():
        raise InputError('info["action_mask"] forbids every action; allow one, or terminate.')
    if acts_per_agent(policy):
        return (actions := _for_each_agent(policy, visit, env, rng)), actions
    if policy is None:
        action = _at_random(visit.mask, env, rng)
    elif hasattr(policy, "actions_"):
        action = _predict(policy, step, visit, env, left)
    else:
        action = plain_action(policy(visit.agents.copy()) if callable(policy) else policy)
    if has_levers(env):
        row = _checked_row(action, visit, env)
        return row.tolist(), to_action(env.action_space, row)
    if (action := to_numpy(action)).size != 1 or action.dtype == object:
        raise InputError(f"policy gave {action!r}; give one action, or a model that is fitted.")
    return (action := _checked_action(action.item(), visit, env)), action


def acts_per_agent(policy: Any) -> bool:
    return isinstance(getattr(policy, "fitted_", None), AgentPolicy)


def _for_each_agent(model: Any, visit: Visit, env: Any, rng: np.random.Generator) -> np.ndarray:
    """Labels that are among the environment's `action_names` become their numbers."""
    if isinstance(getattr(env, "action_space", None), spaces.Discrete) or visit.mask is not None:
        raise InputError(
            "this policy gives each agent its own action; give an environment whose action space is "
            "MultiDiscrete, without masks."
        )
    actions = model.predict(
        visit.agents[None], _context(model, visit), seed=int(rng.integers(2**63))
    )[0]
    names = _action_names(env)
    labels = model.actions_
    if set(labels.tolist()) <= set(names):
        actions = np.array([names.index(each) for each in labels])[np.searchsorted(labels, actions)]
    space, is_text = getattr(env, "action_space", None), actions.dtype.kind == "U"
    if isinstance(space, spaces.MultiDiscrete | spaces.MultiBinary) and (
        is_text or actions.astype(int) not in space
    ):
        raise InputError(
            f"the policy gives {len(actions):,} agents one of {labels.tolist()}, which the action space "
            "does not take; if those are names, list them in the environment's action_names."
        )
    return actions


def _at_random(mask: np.ndarray | None, env: Any, rng: np.random.Generator) -> Any:
    if not has_levers(env):
        return int(rng.choice(actions_of(env) if mask is None else actions_of(env)[mask]))
    levels, row = np.reshape(_masked_levels(env), (-1, 2)), []
    levels = levels if mask is None else levels[mask]
    for lever, (low, high, is_dial) in enumerate(ranges_of(env.action_space)):
        allowed = levels[levels[:, 0] == lever, 1]
        if not (np.isfinite(high - low) and (is_dial or len(allowed))):
            raise InputError(f"lever {lever} is unbounded or wholly masked; give a policy.")
        row.append(rng.uniform(low, high) if is_dial else rng.choice(allowed))
    return to_action(env.action_space, np.array(row))


def _context(model: Any, visit: Visit) -> Any:
    context: Any = None if visit.context is None else visit.context[None]
    names, fitted = visit.context_names, getattr(model, "fitted_", None)
    if names and len(names) == context.size and getattr(fitted, "schema", None) is not None:
        # A model that was fitted on a table matches context by name.
        return dict(zip(names, context[0], strict=True))
    return context


def _predict(model: Any, step: Any, visit: Visit, env: Any, left: int | None) -> Any:
    context, allowed, fitted = _context(model, visit), visit.mask, getattr(model, "fitted_", None)
    if allowed is not None and (levers := getattr(fitted, "levers", None)):
        allowed = flags_for(levers.masked, allowed, env)
    elif allowed is not None and not has_levers(env):
        allowed = allowed[[_action_index(label, env) for label in model.actions_.tolist()]]
    deadline = {}
    if horizon := getattr(fitted, "horizon", None):
        deadline["steps_left"] = np.clip(left or horizon - visit.age, 1, horizon)
    masks = None if allowed is None else allowed[None]
    return step(visit.agents[None], context, masks, **deadline)[0]


def _checked_row(action: Any, visit: Visit, env: Any) -> np.ndarray:
    low, high, is_dial = np.transpose(ranges_of(env.action_space))
    try:
        is_for_all = isinstance(env.action_space, spaces.MultiDiscrete) and np.size(action) == 1
        row = to_row(np.full(len(low), action) if is_for_all else action)
    except (TypeError, ValueError):
        row = np.empty(0)
    rounding = 1e-6 * np.abs(row)
    if (
        row.shape != low.shape
        or not ((low - rounding <= row) & (row <= high + rounding) & (row % 1 <= is_dial)).all()
    ):
        raise InputError(f"policy gave {action!r}; give an action in {env.action_space}.")
    if visit.mask is not None and not flags_for(enumerate(row), visit.mask, env).all():
        raise InputError(
            f'policy chose {action!r}, which info["action_mask"] forbids there; keep to the mask, '
            "or give a fitted model, which honours it."
        )
    return row


def _checked_action(action: Any, visit: Visit, env: Any) -> Any:
    """Check the action against the space and the mask, and turn a name into its number."""
    if not hasattr(getattr(env, "action_space", None), "n") and visit.mask is None:
        return action
    index = _action_index(action, env)
    if visit.mask is not None and not visit.mask[index]:
        raise InputError(
            f'policy chose {action!r}, which info["action_mask"] forbids there; choose among '
            f"{actions_of(env)[visit.mask].tolist()}, or give a fitted model, which honours the mask."
        )
    return int(actions_of(env)[index])


def _action_index(action: Any, env: Any) -> int:
    """The index of an action that is given by its number or by one of `env.action_names`."""
    actions = actions_of(env).tolist()
    names = _action_names(env)
    if action in actions:
        return actions.index(action)
    if action in names and len(names) == len(actions):
        return names.index(action)
    is_word = isinstance(action, str)
    remedy = ", or list its actions' names in the environment's action_names" if is_word else ""
    raise InputError(
        f"the policy's action is {action!r}; give one from {actions[0]} to {actions[-1]}{remedy}."
    )


def _action_names(env: Any) -> list[Any]:
    return list(getattr(getattr(env, "unwrapped", env), "action_names", ()))


def actions_of(env: Any) -> np.ndarray:
    space = getattr(env, "action_space", None)
    if space is None and hasattr(env, "action_names"):
        return np.arange(len(env.action_names))
    if space is None or not hasattr(space, "n") or getattr(space, "shape", None):
        raise InputError(
            f"the action space is {space}; wrap the environment so that it is Discrete."
        )
    return getattr(space, "start", 0) + np.arange(space.n)
