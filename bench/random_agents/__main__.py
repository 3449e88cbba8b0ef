"""Per-agent control on random problems, against its goals: python -m bench.random_agents"""

import argparse
import inspect
import math
import time
import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np

import mf_scale as mf
from bench.cache import cached
from bench.common import print_row, print_table
from bench.per_agent import Independent
from bench.random_agents.problem import SOURCES, Problem
from bench.random_agents.traits import Traits

MARGIN = 0.02  # A smaller difference from the operator's loss is a tie.
KINDS = {
    "All": lambda traits: True,
    "No coupling": lambda traits: traits.coupling == "none",
    "A price": lambda traits: traits.coupling == "price",
    "Contagion": lambda traits: traits.coupling == "contagion",
    "Linear crowding": lambda traits: traits.coupling == "crowding" and traits.shape == "linear",
    "Other crowding": lambda traits: traits.coupling == "crowding" and traits.shape != "linear",
    "Scarce treatment": lambda traits: traits.budget is not None,
    "No budget": lambda traits: traits.budget is None,
    "A fixed rule": lambda traits: traits.varies == "nothing",
    "A varying rule": lambda traits: traits.varies != "nothing",
    "Immediate effects": lambda traits: traits.timing == "immediate",
    "Delayed effects": lambda traits: traits.timing != "immediate",
    "Noise above the effect": lambda traits: traits.noise > 1,
}


class Result(NamedTuple):
    """Losses, and the interval of the gain over the operator, in the same unit."""

    traits: Traits
    loss: float
    trees: float
    selfish: float
    operator: float
    seconds: float
    low: float = math.nan
    high: float = math.nan
    is_trusted: bool = False

    @property
    def holds(self) -> bool:
        return self.low <= self.operator - self.loss <= self.high


def loss_of_trees(problem: Problem) -> float:
    def compute() -> float:
        iterations = min(problem.world.steps, 20)
        return problem.loss(
            Independent(problem.log(), **problem.options, iterations=iterations, every=1)
        )

    sources = [*SOURCES, Path(inspect.getfile(Independent))]
    return cached(("trees", problem.seed, problem.traits), sources, compute)


def judge(problem: Problem, has_rival: bool = True, is_evaluated: bool = True) -> Result:
    log, truth, start = problem.log(), problem.truth, time.process_time()
    model = mf.MeanFieldControl(**problem.options).fit(log)
    seconds = time.process_time() - start
    result = Result(
        problem.traits,
        problem.loss(model),
        loss_of_trees(problem) if has_rival else math.nan,
        problem.loss_of(truth.selfish),
        problem.loss_of(truth.operator),
        seconds,
    )
    if not is_evaluated:
        return result
    gain, gap = mf.evaluate(model, problem.log(1), baseline=mf.LOGGED), truth.best - truth.at_random
    return result._replace(low=gain.low / gap, high=gain.high / gap, is_trusted=gain.trusted)


def figure(number: float) -> str:
    return "" if math.isnan(number) else f"{number:z.2f}"


def summary(results: list[Result]) -> list[object]:
    losses = np.array([(each.loss, each.trees, each.selfish, each.operator) for each in results])
    worse, trees_worse = (losses[:, :2] > losses[:, 3:] + MARGIN).sum(0)
    trusted = [each.holds for each in results if each.is_trusted]
    return [
        len(results),
        *map(figure, np.median(losses, axis=0)),
        worse,
        "" if np.isnan(losses[:, 1]).any() else trees_worse,
        "" if math.isnan(results[0].low) else f"{sum(trusted)} of {len(trusted)}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", nargs=2, type=int, default=(1060, 1119), help="first and last")
    parser.add_argument("--no-rival", action="store_true", help="skip the trees")
    parser.add_argument("--no-evaluation", action="store_true", help="skip the intervals")
    given, results = parser.parse_args(), []
    warnings.simplefilter("ignore", mf.DataWarning)
    losses = ["mf_scale", "Trees", "Selfish", "Operator"]
    header = ["Seed", *losses, "Interval of the gain", "Fit, s", "Problem"]
    print_row(header)
    print_row(["---"] * len(header))
    for seed in range(given.seeds[0], given.seeds[1] + 1):
        found = judge(Problem(seed), not given.no_rival, not given.no_evaluation)
        results.append(found)
        verdict = ("holds" if found.holds else "misses") + (
            "" if found.is_trusted else ", untrusted"
        )
        interval = "" if given.no_evaluation else f"{found.low:.2f} to {found.high:.2f}, {verdict}"
        figures = map(figure, (found.loss, found.trees, found.selfish, found.operator))
        print_row([seed, *figures, interval, f"{found.seconds:.1f}", found.traits])
    print(
        "\nMedian losses. The goals are at most 0.10, at most 3 in 60 worse than the operator, "
        "and that 90% of trusted intervals hold.\n"
    )
    groups = {name: [each for each in results if has(each.traits)] for name, has in KINDS.items()}
    print_table(
        ["", "Problems", *losses, "Worse than the operator", "Trees worse", "Trusted that hold"],
        [[name, *summary(group)] for name, group in groups.items() if group],
    )


if __name__ == "__main__":
    main()
