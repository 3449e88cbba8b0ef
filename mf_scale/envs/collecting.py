"""Logging from any environment that has Gymnasium's interface."""

from collections.abc import Iterator, Mapping
from itertools import count
from typing import Any

import numpy as np

from mf_scale.data.arrays import as_numbers, to_numpy
from mf_scale.data.labels import as_actions, as_records, encode_actions, masked_levels
from mf_scale.data.populations import Populations
from mf_scale.data.transitions import Transitions
from mf_scale.envs.acting import Visit, act, acts_per_agent, as_mask, stepper
from mf_scale.errors import InputError
from mf_scale.runtime.options import checked_seed, whole_number

_DEFAULT_TRANSITIONS = 2000
WEIGHT_LEFT_OUT = 1e-3  # A rollout ends once gamma^t has fallen to this.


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
        env: an environment with one action for the whole population.
        policy: a fitted model, a function from one observation to an action, one action to take
            always, also as `mf.Constant`, or None for uniformly random actions.
        n: stop after this many transitions. With neither this nor `episodes`, it is 2,000.
        episodes: stop after this many episodes.
        length: cut an episode off after this many steps.
        seed: seeds the environment's first reset and the random actions.

    Returns:
        The log, with its episodes.

    Example:
        >>> env = mf.envs.make("epidemic", agents=50)
        >>> mf.collect(env, episodes=2, length=3).episodes.tolist()
        [0, 0, 0, 1, 1, 1]
    """
    if acts_per_agent(policy):
        raise InputError(
            "collect logs one action for the whole population; use mf.evaluate to run this policy."
        )
    n = _DEFAULT_TRANSITIONS if n is None and episodes is None else n
    visits = list(run(env, policy, n, episodes, length, seed))
    steps = [visit for visit in visits if visit.action is not None]
    actions: Any = [visit.action for visit in steps]
    contexts = [visit.context for visit in visits]
    if len({(v.context is None or v.context.shape, v.context_names) for v in visits}) > 1:
        raise InputError(
            'info["context"] is missing at some steps, or changes its size or keys; give it alike at all.'
        )
    allowed = None
    if any(visit.mask for visit in visits):
        logged = masked_levels(encode_actions(as_actions(actions))[0])
        allowed = [visit.allows(logged) for visit in visits]
    context = None if contexts[0] is None else contexts
    populations = Populations([visit.agents for visit in visits], context=context, allowed=allowed)
    rewards, terminals = [step.reward for step in steps], [step.terminated for step in steps]
    episode = [visit.episode for visit in visits]
    if names := getattr(getattr(env, "unwrapped", env), "lever_names", None):
        actions = as_records(np.array(actions), names)
    return Transitions.from_trajectories(
        populations, actions, rewards, episodes=episode, terminals=terminals
    )


def steps_that_count(gamma: float) -> int:
    """The number of steps after which rewards are discounted to `WEIGHT_LEFT_OUT` or less."""
    return int(np.log(WEIGHT_LEFT_OUT) / np.log(max(gamma, WEIGHT_LEFT_OUT))) + 1


def weight_after(steps: int, gamma: float, horizon: int | None) -> float:
    """The share of the discounted weight that comes after so many steps."""
    if not horizon:
        return gamma**steps
    weights = gamma ** np.arange(horizon)
    return float(weights[steps:].sum() / weights.sum())


def discounted_returns(
    env: Any, policy: Any, gamma: float, episodes: int, seed: int, horizon: int | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Run `episodes` episodes up to the horizon, or for the steps that count.

    Gives each one's return, and the `weight_after` it was cut off, or 0 if it terminated.
    """
    rewards: list[list[float]] = [[] for _ in range(whole_number("episodes", episodes))]
    left_out, length = np.ones(len(rewards)), horizon or steps_that_count(gamma)
    for visit in run(env, policy, None, episodes, length, seed, horizon):
        if visit.action is not None:
            rewards[visit.episode].append(visit.reward)
            weight = 0 if visit.terminated else weight_after(visit.age + 1, gamma, horizon)
            left_out[visit.episode] = weight
    return np.array([each @ gamma ** np.arange(len(each)) for each in rewards]), left_out


def run(
    env: Any,
    policy: Any,
    n: int | None,
    episodes: int | None,
    length: int,
    seed: int,
    horizon: int | None = None,
) -> Iterator[Visit]:
    """Yield each population that the policy visits. The arguments are those of `collect`."""
    if isinstance(env, type):
        raise InputError(f"env is the class {env.__name__}; give an instance, {env.__name__}(...).")
    if not (hasattr(env, "reset") and hasattr(env, "step")) or hasattr(env, "num_envs"):
        raise InputError(f"env is a {type(env).__name__}; give a single Gymnasium environment.")
    left = np.inf if n is None else whole_number("n", n)
    length, seed = whole_number("length", length), checked_seed(seed)
    rng = np.random.default_rng([seed, 1])  # The environment itself uses the plain seed.
    for episode in count() if episodes is None else range(whole_number("episodes", episodes)):
        seen, info = _checked_result(env.reset(seed=None if episode else seed), 2, "reset")
        visit, step = _visit(env, episode, 0, seen, info), stepper(policy)
        for age in range(int(min(length, left))):
            action, taken = act(policy, step, visit, env, rng, horizon and horizon - age)
            seen, reward, terminated, truncated, info = _checked_result(env.step(taken), 5, "step")
            yield visit._replace(action=action, reward=_reward(reward), terminated=bool(terminated))
            left -= 1
            # A terminal population is never used, so it may be empty or NaN.
            if terminated and _is_empty_or_not_finite(seen):
                break
            before, visit = visit, _visit(env, episode, age + 1, seen, info)
            if terminated and (visit.context is None or _is_empty_or_not_finite(visit.context)):
                visit = visit._replace(context=before.context, context_names=before.context_names)
            if terminated or truncated:
                break
        yield visit
        if not left:
            return


def _checked_result(result: Any, size: int, method: str) -> tuple[Any, ...]:
    if not isinstance(result, tuple) or len(result) != size:
        raise InputError(
            f"env.{method}() must return {size} values, as Gymnasium's interface has it."
        )
    return result


def _is_empty_or_not_finite(observation: Any) -> bool:
    if observation is None:
        return True
    numbers = to_numpy(as_numbers("the observation", observation))
    return not numbers.size or not np.isfinite(numbers).all()


def _reward(given: Any) -> float:
    if given is None:
        raise InputError("env.step() gave None as the reward; give a number, such as 0.")
    reward = to_numpy(as_numbers("the reward", given))
    if reward.size != 1:
        raise InputError(
            f"the reward has shape {reward.shape}; wrap the environment so that it gives one number "
            "for the whole population, such as the agents' mean."
        )
    return float(reward.item())


def _visit(env: Any, episode: int, age: int, observation: Any, info: Any) -> Visit:
    # Copy the observation, since the environment may reuse its array.
    agents = to_numpy(as_numbers("the observation", observation)).copy()
    if agents.ndim != 2 or not agents.size:
        raise InputError(
            f"the observation has shape {agents.shape}; wrap the environment so that it observes "
            "(agents, d), with one agent or more."
        )
    if not isinstance(info, Mapping):
        raise InputError(f"the environment's info is a {type(info).__name__}; give a dict.")
    context, names = _context(info.get("context"))
    return Visit(episode, agents, context, names, as_mask(info.get("action_mask"), env), age)


def _context(given: Any) -> tuple[np.ndarray | None, tuple[str, ...]]:
    """The context as a flat array and, if it was a dict, its keys in sorted order."""
    if given is None:
        return None, ()
    parts = {str(key): each for key, each in given.items()} if isinstance(given, Mapping) else None
    names = tuple(sorted(parts or ()))
    try:
        values = [given] if parts is None else [parts[name] for name in names]
        numbers = [to_numpy(as_numbers("context", each)).reshape(-1) for each in values]
    except InputError:
        raise InputError(
            f'info["context"] is {given!r:.80}; give numbers or a dict of numbers, with a 0 or 1 for '
            "each category."
        ) from None
    return (np.concatenate(numbers, dtype=np.float64) if numbers else None), names
