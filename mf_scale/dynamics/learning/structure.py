"""Lets the log's likelihood decide how many earlier actions count, and whether a cause is hidden."""

from collections.abc import Callable, Iterator

import torch
from scipy.ndimage import gaussian_filter1d
from torch import Tensor

from mf_scale.dynamics.learning.em import ChainFit
from mf_scale.dynamics.model.chains import Chains
from mf_scale.dynamics.model.features import Features
from mf_scale.dynamics.model.local_noise import LocalNoise
from mf_scale.ridge.algebra import second_moments
from mf_scale.ridge.evidence import weights_of

_ROUNDS, _HIDDEN_ROUNDS = 5, 20
_LEAST_KNOWN = 0.1  # The share of the rows for which an earlier action must be known.
_MOST_PAST_FEATURES = 256
# In log odds. Any misfit passes for a little memory, and its evidence grows with the rows.
_COST, _LAG_COST_PER_ROW, _HIDDEN_COST_PER_ROW = 4.0, 0.003, 0.01
# A smoothed state has been told the action, which flatters its account of the operator.
_HEED = 0.4
_NEGLIGIBLE = 0.02  # Of the steps' variance. With less left over, no cause of any weight is hidden.
_STRONG = 0.3  # Of the variance of an action's largest effect.
_RULED_OUT = 10  # In log odds against the best shape.
_RUNNING = 2.0  # The width of a running mean, in steps.


def structures(
    chains: Chains, noise: LocalNoise, refine: Callable[[ChainFit], ChainFit]
) -> Iterator[ChainFit]:
    """The best fit, and then those of other shapes that the log does not rule out.

    Coarse features find the candidates. `refine` adds the fine ones, as misfit can pass for memory.
    """
    known = int(((chains.past >= 0).double().mean(0) > _LEAST_KNOWN).sum())
    each_lag = chains.log.design.lasting.shape[1] * (1 + chains.log.layout.seen)
    most = min(known, _MOST_PAST_FEATURES // each_lag)
    longest = ChainFit.first(chains, most, noise, chains.seen[:, :0]).improved(_ROUNDS)
    coarse = _shortened(longest)
    coarse = coarse if coarse is longest else coarse.improved(_ROUNDS)
    fit = refine(coarse)
    if (shorter := _shortened(fit)).layout != fit.layout:
        fit = refine(shorter)
    dynamics = fit.model.dynamics
    unexplained = dynamics.variance.covariance.diagonal() / dynamics.targets(dynamics.sample).var(0)
    if known < 2 or unexplained[: fit.layout.seen].max() < _NEGLIGIBLE:
        yield fit
        return
    assert fit.model.operator is not None
    heed = _HEED * fit.model.operator.deliberation(dynamics.sample)
    cost = _COST + _HIDDEN_COST_PER_ROW * len(chains)
    coarse_goal, goal = (each.evidence + heed * each.of_actions + cost for each in (coarse, fit))
    # A hidden cause takes over the faint effects that follow the delay.
    delay = min(_delay(longest), coarse.layout.lags)
    hidden = ChainFit.first(chains, delay, noise, _lasting_errors(longest, delay))
    hidden = hidden.improved(_HIDDEN_ROUNDS, coarse_goal, heed)
    shapes, best = [coarse, hidden, longest], fit
    if hidden.evidence > coarse_goal:
        refined = refine(hidden)
        if refined.evidence + heed * refined.of_actions > goal:
            best = refined.improved(_HIDDEN_ROUNDS // 2)
    yield best

    # Only `hidden` has the actions in its evidence.
    odds = {
        each.layout: each.evidence + heed * each.of_actions * (each is not hidden)
        for each in shapes
    }
    least = odds[hidden.layout if best.layout.hidden else coarse.layout] - _RULED_OUT
    for each in {each.layout: each for each in shapes}.values():
        if each.layout != best.layout and odds[each.layout] > least:
            yield fit if each is coarse else refine(each)


def _shortened(fit: ChainFit) -> ChainFit:
    """Without the earliest actions, as far as they have no effect."""
    cost = _COST + _LAG_COST_PER_ROW * len(fit.chains)
    acting = (lag for lag in range(1, 1 + fit.layout.lags) if _log_odds(fit, lag) > cost)
    layout = fit.layout._replace(lags=max(acting, default=0))
    if layout == fit.layout:
        return fit
    return fit.with_features(
        layout, Features.fit(fit.states(layout), len(fit.chains), is_coarse=True)
    )


def _log_odds(fit: ChainFit, lag: int) -> float:
    """That the action so many steps ago has an effect, for the target that shows it best."""
    features = fit.model.dynamics.features
    return max(each.log_odds(features.numbers, features.lags == lag) for each in fit.revealed)


def _delay(fit: ChainFit) -> int:
    """The last lag at which an action has a strong effect on the population."""
    dynamics, rows = fit.model.dynamics, fit.model.dynamics.sample
    design = dynamics.features(rows.before, rows.taken)
    weights = weights_of(dynamics.posteriors)[:, : fit.layout.seen]
    by_lag = (dynamics.features.lags == lag for lag in range(1 + fit.layout.lags))
    sizes = torch.stack([(design[:, own] @ weights[own]).var(0).sum() for own in by_lag])
    return int((sizes >= _STRONG * sizes.max()).nonzero().max())


def _lasting_errors(fit: ChainFit, lags: int) -> Tensor:
    """(nodes, 1) a guess at a hidden cause: the running mean of what so many lags leave unexplained."""
    dynamics, rows = fit.model.dynamics, fit.states(fit.layout)
    later = rows.before[:, fit.layout.present + lags * rows.design.lasting.shape[1] :]
    later[:] = later.mean(0)
    errors = dynamics.targets(rows) - dynamics.surface(rows.before, rows.taken)
    errors = errors[:, : fit.layout.seen + 1]
    errors = (errors - errors.mean(0)) / errors.std(0).clamp_min(1e-12)
    return leading_cause(running_mean(fit.chains.at_nodes(errors, errors)))


def running_mean(table: Tensor) -> Tensor:
    return torch.from_numpy(gaussian_filter1d(table.numpy(), _RUNNING, axis=0))


def leading_cause(errors: Tensor) -> Tensor:
    """(nodes, 1) their first principal component, with a variance of one."""
    guess = errors @ torch.linalg.eigh(second_moments(errors))[1][:, -1:]
    return guess / guess.std().clamp_min(1e-12).copysign(guess[0])
