"""Row weights that undo what the operator knew and the log does not show."""

import numpy as np
import torch
from torch import Tensor

from mf_scale.coverage.habit import Habit
from mf_scale.data.actions import ActionSet
from mf_scale.data.labels import as_rows
from mf_scale.ridge.pairs import Pairs
from mf_scale.runtime.blocks import spans
from mf_scale.runtime.devices import CPU, moved_to
from mf_scale.runtime.sampling import pick_evenly, pick_rows

_ROWS = 4096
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


def weights_of_pairs(
    pairs: Pairs, chances: np.ndarray, actions: ActionSet, habit: Habit | None, seed: int
) -> Tensor:
    """`stabilised_weights`, with the chances estimated from the kernel's input and the action.

    The estimate is a regression of the logged chances' logarithms, so it is exact for constant
    ones and also suits densities. Its inputs are the action's region, that region's chance under
    the `habit`, and how far each lever is from its usual value there.
    """
    habit, classes = moved_to(habit, CPU), pairs.classes.numpy(force=True)
    logged, in_region = torch.tensor(chances), torch.from_numpy(actions.in_region)
    settings = torch.from_numpy(as_rows(actions.labels)) if actions.levers else in_region[:, :0]
    settings = settings - settings.mean(0)

    def design(rows: np.ndarray | slice) -> Tensor:
        points = pairs.points[rows].cpu()
        return habit.design(points) if habit else points.new_ones(len(points), 1)

    typical = pick_rows(len(classes), _ROWS, seed)
    seen, values = design(typical), settings[classes[typical]]
    usual = torch.linalg.pinv(seen) @ values
    spread = (values - seen @ usual).square().mean(0).sqrt().clamp_min(1e-100)

    def inputs(rows: np.ndarray | slice) -> Tensor:
        seen, taken = design(rows), in_region[classes[rows]]
        off = (settings[classes[rows]] - seen @ usual) / spread
        likely = [(habit.policy(seen) * taken).sum(1).log()] if habit else []
        return torch.column_stack([taken, *likely, off, off.abs(), off**2, (-(off**2)).exp()])

    even = pick_evenly(classes, _ROWS, seed)
    slopes = torch.linalg.pinv(inputs(even), rtol=1e-6) @ logged[even].log()
    estimated = torch.cat([inputs(rows) @ slopes for rows in spans(len(classes), _ROWS)]).exp()
    return stabilised_weights(estimated, logged).to(pairs.points.device)
