"""Boils a context that goes its own way, such as a clock, down to what it does to the outcomes.

A price that jumps at some hours is a rough function of the hour. Everything later is a smooth
function of that price, and of what it is about to be.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mf_scale.dynamics.model.features import bumps
from mf_scale.dynamics.model.observed import Observed
from mf_scale.embedding.views.bumps import with_bumps
from mf_scale.embedding.views.polynomials import squashed, squashed_polynomial
from mf_scale.ridge.algebra import (
    by_action,
    contrasts,
    identity,
    least_squares,
    second_moments,
)
from mf_scale.ridge.evidence import BlockRidge, weights_of

_LENGTHSCALES = 1.2, 0.35, 0.04  # The last one tells the hours of a day apart.
_FEWEST_SHARP, _MOST_BUMPS, _MOST_FEATURES, _MOST_FACTORS = 12, 48, 640, 4
_MOST_COLUMNS = 32
_MOST_STEERED, _CLEAREST = 0.05, 8
_CHANCE = 25  # In rows' worth of variance.
_STEP_STAKE = 3.0  # A step's effect lasts, so it counts as so many rewards.
_MOST_NOW, _MOST_AHEAD, _LEAST_SHARE = 3, 2, 0.06
_FORESIGHT = 0.3, 0.8  # Discounts that stand for soon, and for later.


class Effects(NamedTuple):
    """with_bumps(standardised context, quadratics) @ weights."""

    quadratics: Tensor
    weights: Tensor

    def __call__(self, context: Tensor) -> Tensor:
        return with_bumps(context, self.quadratics) @ self.weights


class _Basis(NamedTuple):
    quadratics: Tensor
    whitening: Tensor
    widths: list[int]

    @classmethod
    def of(cls, context: Tensor, most: int) -> "_Basis":
        """A constant, the columns, bumps on each at every sharpness, and broad ones on all together."""
        every = identity(context)
        count = min(max(most // len(every), 1), _MOST_BUMPS)
        scales = _LENGTHSCALES if count >= _FEWEST_SHARP else _LENGTHSCALES[:1]
        rates = [one / each for one in every for each in scales]
        if len(every) > 1:
            rates.append(every.sum(0) / len(every) ** 0.5)
        blocks = [bumps(context, each, count) for each in rates]
        quadratics, whitenings = zip(*blocks, strict=True)
        whitening = torch.block_diag(every[:1, :1], every, *whitenings)
        widths = [1] * (1 + len(every)) + list(map(len, whitenings))
        return cls(torch.cat(quadratics, dim=1), whitening, widths)

    def __call__(self, context: Tensor) -> Tensor:
        return with_bumps(context, self.quadratics) @ self.whitening


def are_steered(
    log: Observed, context: Tensor, following: Tensor, earlier: Tensor, actions: Tensor
) -> Tensor:
    """Flags for the columns whose next value depends on the actions or the population, as a stock's does.

    A very wide context describes the population rather than its surroundings, so all of it is flagged.

    Args:
        earlier: (n, lags, c) the contexts of the steps before each row, latest first.
        actions: (n, lags) the numbers of those steps' actions, or -1 where a step is unknown.
    """
    if context.shape[1] > _MOST_COLUMNS:
        return torch.ones_like(context[0], dtype=torch.bool)
    basis, changes = _Basis.of(context, _MOST_FEATURES // 4), following - context
    own = basis(context).split(basis.widths, dim=1)
    present = [*own, *filter(torch.numel, [log.taken, squashed(log.before[:, :_CLEAREST])])]

    def helps(fewer: Sequence[Tensor], more: Sequence[Tensor], chance: float = 0.0) -> Tensor:
        alone, both = (BlockRidge.fit(each, changes).left_out_variances for each in (fewer, more))
        return alone - both > (_MOST_STEERED * changes.var(0)).maximum(chance * alone) + 1e-6

    is_known = (actions >= 0)[:, :, None]
    if not is_known.any():
        return helps(own, present)
    # An operator's responses reveal the weather's trend, so actions must tell more than its past does.
    trends = torch.cat([context[:, None], earlier], dim=1).diff(dim=1) * is_known
    history = [*present, is_known[:, :, 0].to(context), *trends.unbind(2)]
    past = log.design.lasting[actions]
    past = (past - past.mean((0, 1))) * is_known
    return helps(own, present) | helps(history, [*history, *past.unbind(1)], _CHANCE / len(log))


def fit_effects(log: Observed, context: Tensor, following: Tensor) -> Effects | None:
    """`log` has the population's coordinates. None if the context does nothing."""
    mixing = contrasts(log.taken)[:, :_MOST_FACTORS]
    # The gaps between actions are about one, however rarely each was taken.
    taken = (
        (log.taken - log.taken.mean(0))
        @ mixing
        / (1.5 * (log.design.effects @ mixing).std(0).max())
    )
    groups = torch.ones_like(taken[:, :1]), taken, squashed(log.before)[:, :_MOST_FACTORS]
    basis = _Basis.of(context, _MOST_FEATURES // sum(each.shape[1] for each in groups))
    now = basis(context)
    centre = now.mean(0) * (torch.arange(now.shape[1], device=now.device) > 0)
    parts = (now - centre).split(basis.widths, dim=1)[1:]

    steps = _STEP_STAKE * (log.after - log.before)
    ends = (1 - log.continues) * _STEP_STAKE**2
    targets = torch.column_stack([log.rewards, ends, steps, log.varying_masks])
    targets = (targets - targets.mean(0))[:, targets.std(0) > 0]
    plain = [log.taken, squashed_polynomial(log.before, 3), by_action(log.before, log.taken)]
    fit = BlockRidge.fit(
        [by_action(each, group) for group in groups for each in parts] + plain, targets
    )
    table, weights = (now - centre)[:, 1:], weights_of(fit.posteriors)

    # Each target has a function of the context for each factor. Those that chance explains are dropped.
    sizes = [group.shape[1] * width for group in groups for width in basis.widths[1:]]
    blocks, functions = iter(weights[: sum(sizes)].split(sizes)), []
    misfits = fit.residuals.square() / (fit.residuals.square().mean(0) + 1e-300)
    for group in groups:
        found = torch.cat([next(blocks).unflatten(0, (group.shape[1], -1)) for _ in parts], dim=1)
        explained = ((table @ found) * group.T[:, :, None]).square().mean(1)
        # Where a factor is large, the errors may be too.
        ratios = (group.square().T @ misfits / group.square().sum(0)[:, None]).clamp_min(1)
        chance = _CHANCE * ratios * fit.left_out_variances / len(log)
        functions.append(found.movedim(1, 0)[:, explained > chance])
    if not sum(each.numel() for each in functions):
        return None
    present, top = _leading(table, torch.cat(functions, dim=1), _MOST_NOW)

    going = log.continues > 0
    onward = least_squares(table[going], (basis(following) - centre)[going, 1:], ridge=1e-3)
    sums = [
        (1 - each) * torch.linalg.solve(identity(onward) - each * onward, onward @ present)
        for each in _FORESIGHT
    ]
    ahead = torch.cat(sums, dim=1)
    ahead = ahead - present @ least_squares(table @ present, table @ ahead)
    later, _ = _leading(table, ahead, _MOST_AHEAD, top)
    weights = torch.cat([present, later], dim=1)
    # Lesser effects get shorter scales, so that they take less of the planner's resolution.
    weights = weights / ((table @ weights).std(0) * top**0.5).sqrt()
    weights = torch.cat([-centre[None, 1:] @ weights, weights])
    return Effects(basis.quadratics, basis.whitening @ weights)


def _leading(table: Tensor, weights: Tensor, most: int, top: float = 0.0) -> tuple[Tensor, float]:
    """The principal mixtures of the functions table @ weights, and the largest one's variance."""
    variances, directions = torch.linalg.eigh(second_moments(table @ weights))
    top = top or float(variances[-1])
    return weights @ directions[:, variances > _LEAST_SHARE * top].flip(1)[:, :most], top
