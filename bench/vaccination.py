"""Whom to vaccinate in Starsim's epidemic on a contact network: python -m bench.vaccination

Starsim is no dependency of the project:

    pip install starsim==3.7.4
"""

import itertools
import sys
import textwrap
import time
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import numpy as np

import mf_scale as mf
from bench import vaccination_rivals as rivals
from bench.cache import cached
from bench.common import print_hardware, print_table
from bench.outside import with_error
from bench.simulators import doses
from bench.simulators.doses import DOSES, PEOPLE, WEEKS, Runs

TUNING, TESTING = range(8), range(100, 116)
LOGS = [range(start, start + 6) for start in (200, 210, 220, 230)]


def kept(work: Callable, *arguments: Any) -> Any:
    key = version("starsim"), work.__name__, arguments
    return cached(key, [Path(doses.__file__), Path(rivals.__file__)], partial(work, *arguments))


def as_log(runs: Runs) -> mf.AgentTransitions:
    parts = runs.states[:, :-1], runs.dosed, runs.rewards, runs.states[:, 1:]
    episodes = np.arange(len(runs.dosed)).repeat(WEEKS)
    return mf.AgentTransitions(*map(np.concatenate, parts), episodes=episodes)


def fit(log: mf.AgentTransitions, **options: Any) -> mf.MeanFieldControl:
    with warnings.catch_warnings(action="ignore", category=mf.DataWarning):
        return mf.MeanFieldControl(costs={True: 1}, budget=DOSES / PEOPLE, **options).fit(log)


def of_model(model: mf.MeanFieldControl, towns: range) -> np.ndarray:
    weeks = itertools.count()
    return doses.returns(lambda states: model.predict(states, seed=next(weeks)), towns)


def compare(logs: Sequence[range], towns: range) -> None:
    operator, weights = kept(rivals.of_operator, towns), kept(rivals.tuned_weights, TUNING)
    index = kept(rivals.of_index, weights, towns) - operator
    print(
        f"## starsim {version('starsim')}\n\nEach person's total reward over {WEEKS} weeks, with its "
        f"standard error over the same {len(towns)} towns, which no log and no tuning saw. The "
        f"operator gets {with_error(operator)}. The tables give gains over that.\n"
    )
    at_random = kept(rivals.at_random, towns) - operator
    print_table(["At random", f"Tuned index {weights}"], [[*map(with_error, (at_random, index))]])

    def cells(trees: np.ndarray, own: np.ndarray) -> list[str]:
        return [*map(with_error, (trees, own, own - trees)), f"{own.mean() / index.mean():.0%}"]

    rows, gains = [], []
    for number, seeds in enumerate(logs, 1):
        log = as_log(kept(doses.logged, seeds))
        start = time.process_time()
        model = fit(log)
        seconds = time.process_time() - start
        gains.append([kept(rivals.of_trees, seeds, towns), of_model(model, towns)] - operator)
        warned = "; ".join(textwrap.shorten(text, 60) for text in model.summary()["warnings"])
        rows.append([number, *cells(*gains[-1]), f"{seconds:.1f}", warned or "no"])
    rows.append(["Mean", *cells(*np.mean(gains, 0)), "", ""])
    header = ["Log", "Per-person trees", "mf_scale", "Less the trees", "Of the index's gain"]
    print_table([*header, "Fit, CPU s", "Warned"], rows)


if __name__ == "__main__":
    try:
        version("starsim")
    except PackageNotFoundError:
        sys.exit(f"starsim is not installed.\n\n{__doc__}")
    print_hardware()
    compare(LOGS, TESTING)
