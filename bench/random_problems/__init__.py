"""Random steering problems with a known optimum, and the logs that operators leave of them.

    problem = Problem(seed, delay=2)  # The traits that are not named come from the seed.
    model = mf.MFFQI(GAMMA, action_space=problem.action_space).fit(problem.log())
    problem.loss(model.controller().step)

A loss is 0 for the best policy that sees the hidden state, and 1 for random actions.
"""

from bench.random_problems.problem import HORIZON, Problem
from bench.random_problems.system import GAMMA
from bench.random_problems.traits import KINDS, PLAIN, Traits

__all__ = ["GAMMA", "HORIZON", "KINDS", "PLAIN", "Problem", "Traits"]
