"""Logged chances show whether the operator foresaw a model's errors, and undo that.

Weights cost precision, so a fit takes them only if they would change it by more than chance.
"""

from dataclasses import replace

import torch
from scipy.special import ndtri
from torch import Tensor
from torch.nn.functional import pad

from mf_scale.dynamics.learning.em import ChainFit
from mf_scale.dynamics.learning.independent import corrected
from mf_scale.dynamics.learning.smoothing import smooth
from mf_scale.dynamics.learning.structure import leading_cause, running_mean
from mf_scale.dynamics.learning.updates import Residuals, Sums, with_weights
from mf_scale.dynamics.learning.variances import with_noise
from mf_scale.dynamics.model.chains import Chains
from mf_scale.dynamics.model.observed import Observed
from mf_scale.dynamics.model.state_space import Linearised, StateSpace
from mf_scale.ridge.algebra import by_action, least_squares, residuals

_FALSE_ALARMS = 0.02
_ROUNDS = 4


def weighted(chains: Chains) -> Chains:
    """Each region's weights add up to its effective number of rows, which sets the posteriors."""
    weights, region = chains.log.weights, chains.log.region
    assert weights is not None
    scales = weights @ region / (weights.square() @ region).clamp_min(1e-300)
    log = replace(chains.log, weights=weights * (region @ scales), is_weighted=True)
    return replace(chains, log=log)


def is_confounded(model: StateSpace, parts: list[Chains], states: Observed) -> bool:
    """A Hausman test of each target's mean error and slopes, under each action.

    `model` was fitted without weights, and gave the rows of the `parts` these `states`.
    """
    sums, start = states.rewards.new_zeros(()), 0
    for chains in parts:
        rows = states.take(slice(start, start := start + len(chains)))
        means = chains.at_nodes(rows.before, rows.after)[:, : rows.layout.moving]
        heavy = replace(chains, log=replace(chains.log, is_weighted=True))
        changes = _scores(unheeded(model), heavy, means) - _scores(model, chains, means)
        causes = _causes(chains.log).T
        sums = sums + torch.stack([causes @ changes, causes.square() @ changes.square()])
    limit = -ndtri(_FALSE_ALARMS / 2 / sums[0].numel())
    return bool((sums[0].abs() > limit * sums[1].sqrt()).any())


def restarted(fit: ChainFit, chains: Chains) -> ChainFit:
    """With a new guess at the hidden cause, which rounds would not take back from the actions.

    The guess is what the chances foretell of the weighted errors, and a running mean of the rest.
    """
    log = chains.log
    assert log.weights is not None
    weights, steps = log.weights[:, None], (log.after - log.before)[:, : log.layout.seen]
    causes, targets = _causes(log), torch.column_stack([steps, log.rewards])
    errors = targets - causes @ least_squares(weights.sqrt() * causes, weights.sqrt() * targets)
    errors = errors / errors.std(0).clamp_min(1e-12)
    rest = residuals(by_action(pad(1 / weights, (1, 0), value=1.0), log.region), errors)
    foretold, rest = (chains.at_nodes(each, each) for each in (errors - rest, rest))
    guess = leading_cause(foretold + running_mean(rest))
    first = ChainFit.first(chains, fit.layout.lags, fit.model.noise, guess)
    model = replace(first.model, on_sample=fit.model.on_sample)
    return first._replace(model=smooth(model, chains, first.path.means).model)


def reweighted(fit: ChainFit, chains: Chains) -> ChainFit:
    """More rounds, on the fit's chains with their weights. The operator is left as it was."""
    model, path = unheeded(fit.model), fit.path
    for _ in range(_ROUNDS):
        path = smooth(model, chains, path.means, refits=False).path
        found = Residuals.of(model, chains, path)
        equations = Sums.of(model, chains, found).equations(model)
        if not fit.layout.hidden:  # Only its variance pins a hidden cause's scale.
            model = with_noise(model, chains, path, found)
        model = with_weights(model, *equations)
    return ChainFit(chains, replace(model, operator=fit.model.operator), path)


def unheeded(model: StateSpace) -> StateSpace:
    """Once rows are weighted, their actions say nothing more about the state."""
    assert model.operator is not None
    softmax = replace(model.operator.softmax, weights=0 * model.operator.softmax.weights)
    return replace(model, operator=replace(model.operator, softmax=softmax))


def _causes(log: Observed) -> Tensor:
    return by_action(pad(log.before, (1, 0), value=1.0), log.region)


def _scores(model: StateSpace, chains: Chains, means: Tensor) -> Tensor:
    if chains.are_short and not model.dynamics.layout.hidden:
        near, biases = corrected(model, chains)
        return chains.log.weighed(near.weights * (near.errors - biases))
    near = Linearised.of(model, chains, smooth(model, chains, means, refits=False).path.means)
    return chains.log.weighed(near.weights * near.errors)
