"""Choosing an action in an environment. A discrete action counts as the value of a single lever."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from mf_scale.control.policy import AgentPolicy
from mf_scale.data.arrays import as_numbers, to_numpy
from mf_scale.data.labels import plain_action
from mf_scale.data.spaces import Range, ranges_of, to_action, to_row
from mf_scale.errors import InputError

# For each lever and discrete value, whether it is allowed. It is empty if the environment gave none.
Mask = dict[tuple[int, int], bool]


class Visit(NamedTuple):
    """One observed population and what followed it. The last of an episode has no action."""

    episode: int
    agents: np.ndarray
    context: np.ndarray | None
    context_names: tuple[str, ...]
    mask: Mask
    age: int
    action: Any = None
    reward: float = np.nan
    terminated: bool = False

    def allows(self, levels: Iterable[Any]) -> np.ndarray:
        """A flag for each pair of a lever and a value."""
        return np.array([self.mask.get(tuple(each), True) for each in levels], bool)


def has_levers(env: Any) -> bool:
    space = getattr(env, "action_space", None)
    return isinstance(space, spaces.Box | spaces.MultiDiscrete | spaces.Tuple)


def actions_of(env: Any) -> np.ndarray:
    space = getattr(env, "action_space", None)
    if space is None and hasattr(env, "action_names"):
        return np.arange(len(env.action_names))
    if space is None or not hasattr(space, "n") or getattr(space, "shape", None):
        raise InputError(
            f"the action space is {space}; wrap the environment so that it is Discrete."
        )
    return getattr(space, "start", 0) + np.arange(space.n)


def as_mask(given: Any, env: Any) -> Mask:
    if given is None:
        return {}
    if isinstance(given, tuple):  # As Gymnasium has it, with None for a Box.
        given = to_row([each for each in given if each is not None])
    flags = to_numpy(as_numbers('info["action_mask"]', given)).reshape(-1) != 0
    levels = [(k, value) for k, each in enumerate(_ranges(env)) for value in _values(each)]
    if len(flags) != len(levels):
        kind = "values of the discrete levers" if has_levers(env) else "actions"
        raise InputError(
            f'info["action_mask"] has {len(flags)} flags; give one for each of the {len(levels)} '
            f"{kind}."
        )
    return dict(zip(levels, flags.tolist(), strict=True))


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
    if visit.mask and not any(visit.mask.values()):
        raise InputError('info["action_mask"] forbids every action; allow one, or terminate.')
    if acts_per_agent(policy):
        return (actions := _for_each_agent(policy, visit, env, rng)), actions
    if policy is None:
        action = _at_random(visit, env, rng)
    elif hasattr(policy, "actions_"):
        action = _predict(policy, step, visit, env, left)
    else:
        action = plain_action(policy(visit.agents.copy()) if callable(policy) else policy)
    row = _checked_row(action, env) if has_levers(env) else [_number_of(action, env)]
    if not (is_allowed := visit.allows(enumerate(row))).all():
        lever = int(is_allowed.argmin())
        others = [value for (k, value), flag in visit.mask.items() if k == lever and flag]
        raise InputError(
            f'policy chose {action!r}, which info["action_mask"] forbids there; choose among '
            f"{others} in place of {row[lever]:g}, or give a fitted model, which honours the mask."
        )
    return (
        (row, to_action(env.action_space, np.array(row))) if has_levers(env) else (row[0], row[0])
    )


def acts_per_agent(policy: Any) -> bool:
    return isinstance(getattr(policy, "fitted_", None), AgentPolicy)


def _for_each_agent(model: Any, visit: Visit, env: Any, rng: np.random.Generator) -> np.ndarray:
    """Labels that are among the environment's `action_names` become their numbers."""
    if isinstance(getattr(env, "action_space", None), spaces.Discrete) or visit.mask:
        raise InputError(
            "this policy gives each agent its own action; give an environment whose action space is "
            "MultiDiscrete, without masks."
        )
    actions = model.predict(
        visit.agents[None], _context(model, visit), seed=int(rng.integers(2**63))
    )[0]
    names = action_names_of(env)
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


def _at_random(visit: Visit, env: Any, rng: np.random.Generator) -> Any:
    row = []
    for lever, span in enumerate(_ranges(env)):
        allowed = [value for value in _values(span) if visit.mask.get((lever, value), True)]
        if not (np.isfinite(span.high - span.low) and (span.is_dial or allowed)):
            raise InputError(f"lever {lever} is unbounded or wholly masked; give a policy.")
        row.append(rng.uniform(span.low, span.high) if span.is_dial else rng.choice(allowed))
    return to_action(env.action_space, np.array(row)) if has_levers(env) else row[0]


def _context(model: Any, visit: Visit) -> Any:
    context: Any = None if visit.context is None else visit.context[None]
    names, fitted = visit.context_names, getattr(model, "fitted_", None)
    if names and len(names) == context.size and getattr(fitted, "schema", None) is not None:
        # A model that was fitted on a table matches context by name.
        return dict(zip(names, context[0], strict=True))
    return context


def _predict(model: Any, step: Any, visit: Visit, env: Any, left: int | None) -> Any:
    fitted, masks = getattr(model, "fitted_", None), None
    if visit.mask and (levers := getattr(fitted, "levers", None)):
        masks = visit.allows(levers.masked)[None]
    elif visit.mask:
        masks = visit.allows((0, _number_of(each, env)) for each in model.actions_.tolist())[None]
    deadline = {}
    if horizon := getattr(fitted, "horizon", None):
        deadline["steps_left"] = np.clip(left or horizon - visit.age, 1, horizon)
    return step(visit.agents[None], _context(model, visit), masks, **deadline)[0]


def _checked_row(action: Any, env: Any) -> list[float]:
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
    return row.tolist()


def _number_of(given: Any, env: Any) -> Any:
    """The action that is given by its number or by one of `env.action_names`."""
    if (array := to_numpy(given)).size != 1 or array.dtype == object:
        raise InputError(f"policy gave {given!r}; give one action, or a model that is fitted.")
    action, names = array.item(), action_names_of(env)
    if not hasattr(getattr(env, "action_space", None), "n"):
        return action
    actions = actions_of(env).tolist()
    if action in actions:
        return int(action)
    if action in names and len(names) == len(actions):
        return actions[names.index(action)]
    is_word = isinstance(action, str)
    remedy = ", or list its actions' names in the environment's action_names" if is_word else ""
    raise InputError(
        f"the policy's action is {action!r}; give one from {actions[0]} to {actions[-1]}{remedy}."
    )


def action_names_of(env: Any) -> list[Any]:
    return list(getattr(getattr(env, "unwrapped", env), "action_names", ()))


def _ranges(env: Any) -> list[Range]:
    if has_levers(env):
        return ranges_of(env.action_space)
    actions = actions_of(env)
    return [Range(actions[0], actions[-1], is_dial=False)]


def _values(span: Range) -> range:
    return range(0) if span.is_dial else range(int(span.low), int(span.high) + 1)
