"""What Q is worth to someone who sees only one population, and nothing of what came before."""

from itertools import islice

import numpy as np
import torch
from scipy.spatial import KDTree
from torch import Tensor
from torch.nn.functional import pad

from mf_scale.dynamics.model.simulation import simulate
from mf_scale.dynamics.model.state_space import StateSpace
from mf_scale.dynamics.planning.anchors import AnchorProblem
from mf_scale.embedding.noise import square_root
from mf_scale.ridge.algebra import least_squares

_RUNS, _STEPS, _NEIGHBOURS = 128, 24, 12


def averaging(
    problem: AnchorProblem, q: Tensor, model: StateSpace, starts: Tensor, seed: int
) -> Tensor:
    """(M, M) weights for the mean over the states that look like each anchor, where the policy goes."""
    dynamics, layout, rng = model.dynamics, model.dynamics.layout, np.random.default_rng([seed, 15])

    def best(states: Tensor) -> Tensor:
        return problem.interpolation(q, states).argmax(1)

    first = starts[rng.integers(len(starts), size=_RUNS)]
    steps = simulate(dynamics, first, best, rng, problem.anchors.aminmax(dim=0))
    states = torch.cat([each.states for each in islice(steps, _STEPS)])
    errors = states.new_tensor(rng.standard_normal((len(states), layout.seen)))
    errors = pad(errors @ square_root(model.noise.covariance), (0, layout.context))
    seen, wanted = layout.visible(states) + errors, layout.visible(problem.anchors)
    near = KDTree(seen.numpy()).query(wanted.numpy(), _NEIGHBOURS)[1].T
    slopes = least_squares(seen - seen.mean(0), states[:, : layout.present])
    moves = pad((wanted - seen[near]) @ slopes, (0, states.shape[1] - layout.present))
    return problem.interpolation.weights(states[near] + moves)
