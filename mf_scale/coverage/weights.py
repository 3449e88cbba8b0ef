"""Row weights that undo what the operator knew and the log does not show."""

from torch import Tensor

_LEAST = 1e-3  # Of the median weight. A solver divides by them.


def stabilised_weights(estimated: Tensor, logged: Tensor) -> Tensor:
    """(n,) inverse-propensity weights with mean 1, from two chances of each logged action.

    The `estimated` ones may depend only on the action and on what the weighted model sees. Their
    errors then add noise but no bias, and their scale does not matter. Weights are truncated at
    sqrt(n) times the median, so that no row steers a fit, while the bias vanishes in a long log.
    """
    weights = estimated / logged
    weights = (weights / weights.median()).clamp(_LEAST, len(weights) ** 0.5)
    return weights / weights.mean()
