"""Closed-loop loss on random problems with delays, clocks and hidden causes: python -m bench.memory

A loss is 0 for the best policy that sees the hidden state, and 1 for random actions.
"""

import argparse
import ast
import sys
import textwrap
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from bench.common import print_row, print_table, run_tables
from bench.random_problems import KINDS, PLAIN, Problem
from bench.trial import Trial

# Nothing may be tuned on the second range.
SEEDS = {"development": range(100), "report": range(1000, 1100)}
AGENTS, TRANSITIONS = (40, 400, 4000), (2000, 20_000, 200_000)
_PER_KIND, _PER_SIZE, _EPISODE = 12, 6, 50
_HEADER = ["Seed", "Problem", "Loss", "Operator", "True model", "Lone predict", "Best memoryless"]
_HEADER += ["Fit, s", "CPU, s", "Worse", "Warned"]


@dataclass
class Benchmark:
    """`count` replaces each table's number of seeds. `traits` hold for every problem."""

    seeds: range
    count: int | None = None
    kinds: Iterable[str] = tuple(KINDS)
    traits: dict[str, Any] = field(default_factory=dict)
    options: dict[str, Any] = field(default_factory=dict)

    def problems(self) -> None:
        print("## Random problems\n")
        trials = self._listed(self._problem(seed) for seed in self._seeds(len(self.seeds)))
        print_table(["Measure", "Found", "Goal"], goals(trials))

    def each_kind(self) -> None:
        print("## Each kind alone\n")
        rows = []
        for kind in self.kinds:
            forms, seeds = KINDS[kind], self._seeds(_PER_KIND)
            trials = self._listed(self._problem(seed, forms[seed % len(forms)]) for seed in seeds)
            losses, operator = [t.loss for t in trials], [t.operator_loss for t in trials]
            figures = np.median(losses), np.mean(losses), np.median(operator), _lone_gap(trials)
            rows.append([kind, *(f"{each:.3f}" for each in figures), _worse(trials)])
        header = ["Kind", "Median loss (goal: 0.15)", "Mean", "Operator's median"]
        print_table([*header, "Lone predict's gap", "Worse than the operator"], rows)

    def agents(self) -> None:
        print("## More agents\n\nThe loss should fall.\n")
        systems = {"as drawn": {}, "embedding only": PLAIN | {"signal": "embedding"}}
        sizes = {
            f"{name}, N = {count:,}": traits | {"agents": count, "columns": 8, "shape": (40, 50)}
            for name, traits in systems.items()
            for count in AGENTS
        }
        self._sweep(sizes)

    def transitions(self) -> None:
        print("## Longer logs\n\nThe loss should fall, and the time grow no faster than n.\n")
        shapes = {f"n = {n:,}": (n // _EPISODE, _EPISODE) for n in TRANSITIONS}
        self._sweep({name: {"agents": 60, "columns": 8, "shape": s} for name, s in shapes.items()})

    def _sweep(self, sizes: dict[str, dict[str, Any]]) -> None:
        """Every size meets the same systems."""
        print_table_head(["Size", "Median loss", "Mean", "Median fit, s", "Each seed's loss"])
        for name, traits in sizes.items():
            problems = (self._problem(seed, traits) for seed in self._seeds(_PER_SIZE))
            trials = (Trial(problem, **self.options) for problem in problems)
            losses, seconds = np.array([(each.loss, each.seconds) for each in trials]).T
            middle = f"{np.median(losses):.3f}", f"{losses.mean():.3f}", f"{np.median(seconds):.1f}"
            print_row([name, *middle, " ".join(f"{loss:.3f}" for loss in losses)])
        print()

    def _seeds(self, usual: int) -> range:
        return self.seeds[: self.count or usual]

    def _problem(self, seed: int, traits: dict[str, Any] | None = None) -> Problem:
        return Problem(seed, **(traits or {}) | self.traits)

    def _listed(self, problems: Iterable[Problem]) -> list[Trial]:
        print_table_head(_HEADER)
        trials = []
        for problem in problems:
            trials.append(trial := Trial(problem, **self.options))
            losses = [trial.loss, trial.operator_loss, trial.tracking_loss]
            losses += [trial.lone_loss, trial.memoryless_loss]
            figures = [f"{loss:.3f}" for loss in losses]
            figures += [f"{seconds:.1f}" for seconds in (trial.seconds, trial.cpu_seconds)]
            warned = "; ".join(textwrap.shorten(text, 60) for text in trial.warnings) or "no"
            print_row([problem.seed, problem.traits, *figures, "WORSE" * trial.is_worse, warned])
        print()
        return trials


def print_table_head(header: list[str]) -> None:
    """For rows that are printed as they come."""
    print_row(header)
    print_row(["---"] * len(header))


def goals(trials: list[Trial]) -> list[list[str]]:
    def middle(losses: list[float]) -> str:
        return f"median {np.median(losses):.3f}, mean {np.mean(losses):.3f}"

    alarms = sum(bool(each.warnings) and not each.is_worse for each in trials)
    rows = [
        ["Loss", middle([each.loss for each in trials]), "at most 0.06 and 0.25"],
        ["The operator's", middle([each.operator_loss for each in trials]), ""],
        ["The true model's, from the same view", middle([t.tracking_loss for t in trials]), ""],
        ["Worse than the operator by over 0.05", _worse(trials), "at most 3 of 100, none silent"],
        ["Warned, though no worse", f"{alarms} of {len(trials)}", ""],
        ["Lone predict less the best memoryless rule", f"median {_lone_gap(trials):.3f}", "0.1"],
    ]
    if times := [each.seconds for each in trials if np.prod(each.problem.traits.shape) == 2000]:
        found = f"median {np.median(times):.1f}, longest {max(times):.1f}"
        rows.append(["Seconds to fit at n = 2,000", found, "at most 3"])
    return rows


def _worse(trials: list[Trial]) -> str:
    worse = [each for each in trials if each.is_worse]
    return f"{len(worse)} of {len(trials)}, {sum(not each.warnings for each in worse)} silent"


def _lone_gap(trials: list[Trial]) -> float:
    return np.median([each.lone_loss - each.memoryless_loss for each in trials])


def _setting(text: str) -> tuple[str, Any]:
    name, value = text.split("=", 1)
    with suppress(ValueError, SyntaxError):
        return name, ast.literal_eval(value)
    return name, value


def main() -> None:
    epilog = "--tables picks from problems, kinds, agents and transitions. The default is all."
    parser = argparse.ArgumentParser(description=__doc__, epilog=epilog)
    settings = {"nargs": "+", "type": _setting, "default": [], "metavar": "NAME=VALUE"}
    parser.add_argument("--seeds", choices=SEEDS, default="development")
    parser.add_argument(
        "--skip", type=int, default=0, help="leave out this many seeds at the start"
    )
    parser.add_argument("--count", type=int, help="how many seeds each table takes")
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=list(KINDS))
    parser.add_argument("--traits", **settings, help="fixed for every problem, as in delay=2")
    parser.add_argument("--options", **settings, help="for the fit, as in backup=log")
    given, sys.argv[1:] = parser.parse_known_args()
    seeds, options = SEEDS[given.seeds][given.skip :], dict(given.options)
    benchmark = Benchmark(seeds, given.count, given.kinds, dict(given.traits), options)
    Trial(Problem(0, **PLAIN | {"shape": (10, 30)}), **options)  # Compiling is not to be timed.
    tables = {
        "problems": benchmark.problems,
        "kinds": benchmark.each_kind,
        "agents": benchmark.agents,
        "transitions": benchmark.transitions,
    }
    run_tables(tables, __doc__)


if __name__ == "__main__":
    sys.stdout.reconfigure(line_buffering=True)
    main()
