"""A ridge regression's errors on rows that it has not seen, without fitting it again.

Rows with the same number in `specimens` are left out together.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from mf_scale.ridge.algebra import identity
from mf_scale.ridge.basis import jittered_cholesky, upper_product_
from mf_scale.ridge.solvers.nystrom import Nystrom
from mf_scale.runtime.blocks import spans
from mf_scale.runtime.sampling import pick_groups, pick_rows

_MOST_LEFT_OUT, _AT_ONCE = 4096, 512
_MOST_ALONG, _FOLDS = 2**17, 16


class Errors(NamedTuple):
    """Of s rows.

    Attributes:
        unseen, seen: (s, c) the targets less their predictions, from fits without and with each row.
        variances: (s,) what the kernel and the ridge imply for the first.
        missed: the mean variance that any centres miss.
    """

    unseen: Tensor
    seen: Tensor
    variances: Tensor
    missed: float = 0.0


def left_out_rows(count: int, specimens: Tensor | None, seed: int) -> Tensor:
    """Each takes its whole specimen along, so with many rows they come from only some specimens."""
    if specimens is None:
        return torch.from_numpy(pick_rows(count, _MOST_LEFT_OUT, seed))
    members = pick_groups(specimens.numpy(force=True), _MOST_ALONG, _FOLDS, seed)
    return torch.from_numpy(members[pick_rows(len(members), _MOST_LEFT_OUT, seed)])


def left_out_exactly(
    explains: Tensor, coefficients: Tensor, noise: Tensor, rows: Tensor, specimens: Tensor | None
) -> Errors:
    """`explains` is a root of the system's inverse."""
    variances = torch.linalg.vector_norm(explains, dim=1) ** -2
    errors = coefficients * variances[:, None]
    if specimens is not None:
        numbers, order = specimens.sort()
        for own in order.split(numbers.unique_consecutive(return_counts=True)[1].tolist()):
            if len(own) > 1:
                covariance = torch.linalg.inv(explains[own] @ explains[own].T)
                errors[own], variances[own] = covariance @ coefficients[own], covariance.diagonal()
    return Errors(errors[rows], (noise * coefficients)[rows], variances[rows])


def left_out_on_centres(
    solver: Nystrom, targets: Tensor, coefficients: Tensor, rows: Tensor, specimens: Tensor | None
) -> Errors:
    """Specimens are left out in folds."""
    residuals, spread, noise, missed = _on_centres(solver, targets, coefficients, rows)
    # One less the leverage. An iterative solver's factor is an estimate, so it may fall to zero.
    kept = (1 - torch.linalg.vector_norm(spread, dim=1).square()).clamp_min(1e-9)
    errors = residuals / kept[:, None]
    for members in _folds(specimens, rows):
        gram, moments = torch.zeros_like(solver.inverse_root), torch.zeros_like(coefficients)
        for some in members.split(_MOST_LEFT_OUT):
            misfit, features = _on_centres(solver, targets, coefficients, some)[:2]
            gram.addmm_(features.T, features)
            moments.addmm_(features.T, misfit)
        lower, own = jittered_cholesky(identity(gram) - gram), torch.isin(rows, members)
        reach = torch.linalg.solve_triangular(lower, spread[own].T, upper=False).T
        pulls = torch.linalg.solve_triangular(lower, moments, upper=False)
        errors[own], kept[own] = residuals[own] + reach @ pulls, 1 / (1 + reach.square().sum(1))
    # The fit takes what the centres miss for noise, and so errs even at the centres.
    extra = float(missed.mean())
    roots = noise.sqrt()[:, None]
    return Errors(errors * roots, residuals * roots, (noise + extra) / kept + missed, extra)


def _on_centres(
    solver: Nystrom, targets: Tensor, coefficients: Tensor, rows: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Residuals and posterior features over the noise's root, that noise, and what the centres miss."""
    system, basis = solver.system, solver.basis
    sample = system.operator.source.take(rows)
    noise = system.partition.collect(system.noise, rows)
    residuals, missed = targets[rows], basis.kernel.diagonal(sample)
    spread = noise.new_empty(len(rows), len(basis))
    for span in spans(len(rows), _AT_ONCE):
        block = basis.columns(sample.take(span))
        residuals[span] -= block @ coefficients
        features = upper_product_(block, basis.whitening)
        missed[span] = (missed[span] - features.square().sum(1)).clamp_min(0)
        spread[span] = upper_product_(features, solver.inverse_root)
    return residuals.div_(noise.sqrt()), spread.div_(noise.sqrt()), noise[:, 0], missed


def _folds(specimens: Tensor | None, rows: Tensor) -> Iterator[Tensor]:
    """The members of those rows' specimens, as far as they have several."""
    if specimens is not None:
        numbers = specimens[rows].unique()
        numbers = numbers[specimens.bincount()[numbers] > 1]
        for fold in range(min(_FOLDS, len(numbers))):
            yield torch.isin(specimens, numbers[fold::_FOLDS]).nonzero()[:, 0]
