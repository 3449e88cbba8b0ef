"""Logging from any environment that has Gymnasium's interface."""

from collections.abc import Iterator
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from mf_scale.data.arrays import as_numbers, to_numpy
from mf_scale.data.populations import Populations
from mf_scale.data.transitions import Transitions
from mf_scale.errors import InputError
from mf_scale.runtime.options import checked_seed, whole_number

_USUAL_TRANSITIONS = 2000


class Visit(NamedTuple):
    """A population and what followed. An episode's last has no action."""

    episode: int
    agents: np.ndarray
    context: np.ndarray | None
    mask: np.ndarray | None
    action: Any = None
    reward: float = np.nan
    terminated: bool = False


def collect(
    env: Any,
    policy: Any = None,
    *,
    n: int | None = None,
    episodes: int | None = None,
    length: int = 1000,
    seed: int = 0,
) -> Transitions:
    """Run a Gymnasium environment that observes (N, d) populations, and log what happens.

    A terminated episode ends in a terminal transition; a truncated one is only cut off.
    `info["action_mask"]` and `info["context"]` are logged and honoured where they are given.

    Args:
        policy: a fitted model, a function from one observation to an action, one action to take
            always, or None for uniformly random actions.
        n: stop after this many transitions. With neither this nor `episodes`, it is 2,000.
        episodes: stop after this many episodes.
        length: cut an episode off after this many steps.
        seed: seeds the environment's first reset and the random actions.
    """
    n = _USUAL_TRANSITIONS if n is None and episodes is None else n
    visits = list(run(env, policy, n, episodes, length, seed))
    steps = [visit for visit in visits if visit.action is not None]
    actions = [visit.action for visit in steps]
    contexts = [visit.context for visit in visits]
    if len({None if each is None else each.shape for each in contexts}) > 1:
        raise InputError(
            'info["context"] is missing at some steps, or changes size; give it at all.'
        )
    allowed = None
    if any(visit.mask is not None for visit in visits):
        logged = np.unique(actions) - actions_of(env)[0]
        allowed = [np.ones(len(logged)) if v.mask is None else v.mask[logged] for v in visits]
    populations = Populations(
        [visit.agents for visit in visits],
        context=None if contexts[0] is None else contexts,
        allowed=allowed,
    )
    return Transitions.from_trajectories(
        populations,
        actions,
        [visit.reward for visit in steps],
        episodes=[visit.episode for visit in visits],
        terminals=[visit.terminated for visit in steps],
    )


def run(
    env: Any, policy: Any, n: int | None, episodes: int | None, length: int, seed: int
) -> Iterator[Visit]:
    """See `collect`."""
    if not (hasattr(env, "reset") and hasattr(env, "step")) or hasattr(env, "num_envs"):
        raise InputError(f"env is a {type(env).__name__}; give a single Gymnasium environment.")
    left = np.inf if n is None else whole_number("n", n)
    length, seed = whole_number("length", length), checked_seed(seed)
    rng = np.random.default_rng([seed, 1])  # The environment's stream begins at the bare seed.
    for episode in count() if episodes is None else range(whole_number("episodes", episodes)):
        visit = _visit(episode, *_answer(env.reset(seed=None if episode else seed), 2, "reset"))
        for _ in range(int(min(length, left))):
            action = _choose(policy, visit, env, rng)
            seen, reward, terminated, truncated, info = _answer(env.step(action), 5, "step")
            yield visit._replace(action=action, reward=float(reward), terminated=bool(terminated))
            left -= 1
            # Nothing is read from a terminal population, and it may have died out.
            if terminated and (seen is None or not len(seen)):
                break
            after = _visit(episode, seen, info)
            visit = (
                after._replace(context=visit.context)
                if terminated and after.context is None
                else after
            )
            if terminated or truncated:
                break
        yield visit
        if not left:
            return


def _answer(result: Any, size: int, method: str) -> tuple[Any, ...]:
    if not isinstance(result, tuple) or len(result) != size:
        raise InputError(
            f"env.{method}() must return {size} values, as Gymnasium's interface has it."
        )
    return result


def _visit(episode: int, observation: Any, info: dict[str, Any]) -> Visit:
    # Copies, since an environment may go on writing to its arrays.
    agents = to_numpy(as_numbers("the observation", observation)).copy()
    if agents.ndim != 2 or not agents.size:
        raise InputError(
            f"the observation has shape {agents.shape}; wrap the environment so that it observes "
            "(agents, d), with one agent or more."
        )
    context, mask = info.get("context"), info.get("action_mask")
    return Visit(
        episode,
        agents,
        None if context is None else np.array(context, np.float64).reshape(-1),
        None if mask is None else np.array(mask, bool).reshape(-1),
    )


def _choose(policy: Any, visit: Visit, env: Any, rng: np.random.Generator) -> Any:
    mask = visit.mask
    if policy is None:
        choices = actions_of(env) if mask is None else actions_of(env)[mask]
        if not len(choices):
            raise InputError('info["action_mask"] forbids every action; allow one, or terminate.')
        return int(rng.choice(choices))
    if hasattr(policy, "actions_"):
        context = None if visit.context is None else visit.context[None]
        allowed = None if mask is None else mask[policy.actions_ - actions_of(env)[0]][None]
        return policy.predict(visit.agents[None], context, allowed)[0].item()
    action = to_numpy(policy(visit.agents.copy()) if callable(policy) else policy)
    if action.size != 1 or action.dtype == object:
        raise InputError(f"policy gave {action!r}; give one action, or a model that is fitted.")
    return action.item()


def actions_of(env: Any) -> np.ndarray:
    if hasattr(env, "action_names"):
        return np.arange(len(env.action_names))
    space = env.action_space
    if not hasattr(space, "n") or space.shape:
        raise InputError(
            f"the action space is {space}; wrap the environment so that it is Discrete."
        )
    return space.start + np.arange(space.n)
