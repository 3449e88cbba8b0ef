"""The fitted controller in other people's simulators: python -m bench.outside

They are no dependencies of the project. CityLearn 2.1.2 ships its data, but pins old packages that it
runs without. So, in an environment that has mf_scale:

    pip install starsim==3.7.4 gym==0.26.2 simplejson
    pip install --no-deps citylearn==2.1.2
"""

import sys
import textwrap
import time
import warnings
from collections.abc import Callable
from functools import partial
from importlib.metadata import PackageNotFoundError, version
from inspect import getfile
from pathlib import Path
from typing import Any

import numpy as np

import mf_scale as mf
from bench.cache import cached
from bench.common import print_table, run_tables
from bench.simulators.batteries import Batteries
from bench.simulators.epidemic import Epidemic
from bench.simulators.episodes import STEPS, Episodes, Simulator, follow, run, tune

SIMULATORS = {"starsim": Epidemic, "citylearn": Batteries}
TUNING, TESTING = range(16), range(80, 120)
LOGGING = {"habit": range(16, 46), "tuned": range(46, 76)}
_EXPLORE = 0.15
_MOST_TRIED = 200  # Episodes. They are slow to simulate, so a larger trial is cut to this.


def as_log(episodes: Episodes) -> mf.Transitions:
    # An episode's last row only shows where it had got to.
    actions, rewards = (np.pad(each, ((0, 0), (0, 1))).ravel() for each in episodes[2:])
    agents, context = (np.concatenate(each) for each in episodes[:2])
    numbers = np.arange(len(episodes.agents)).repeat(STEPS + 1)
    populations = mf.Populations(agents, context=context)
    return mf.Transitions.from_trajectories(populations, actions, rewards, episodes=numbers)


def with_error(returns: np.ndarray) -> str:
    return f"{returns.mean():.2f} ± {returns.std(ddof=1) / np.sqrt(len(returns)):.2f}"


def compare(simulator: type[Simulator], release: str) -> None:
    """One operator follows the simulator's habit, and one the tuned rule. Both explore."""
    sources = [Path(getfile(each)) for each in (simulator, run)]

    def kept(work: Callable, *arguments: Any) -> Any:
        key = release, work.__name__, arguments
        return cached(key, sources, partial(work, simulator, *arguments))

    rules = {"habit": simulator.HABIT, "tuned": kept(tune, TUNING)}
    tuned, rows, verdicts, trials = kept(follow, rules["tuned"], TESTING).returns, [], [], []
    for name, seeds in LOGGING.items():
        settings = rules[name]
        log = as_log(kept(follow, settings, seeds, _EXPLORE))
        operator = kept(follow, settings, TESTING, _EXPLORE)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", mf.DataWarning)
            start = time.perf_counter()
            model = mf.MFFQI(progress=False).fit(log)
            seconds = time.perf_counter() - start
        with warnings.catch_warnings(action="ignore", category=mf.DataWarning):
            fitted = run(simulator, model.controller().step, TESTING)
            found = mf.assess(model, log)
        gains = (fitted.rewards - operator.rewards) @ model.gamma ** np.arange(STEPS)
        gain = found.comparisons[0]
        verdicts.append([name, found.decision, gain.figures(), gain.trusted, with_error(gains)])
        # CityLearn's year of data has no episodes to spare.
        if found.experiment and found.experiment.is_trial and simulator is not Batteries:
            half = min(found.experiment.episodes, _MOST_TRIED) // 2
            tried = run(simulator, model.controller().step, range(1000, 1000 + half))
            usual = kept(follow, settings, range(2000, 2000 + half), _EXPLORE)
            after = mf.assess(model, log, trial=(as_log(tried), as_log(usual)))
            trials.append(
                [name, found.experiment.episodes, 2 * half, after.decision, after.trial.figures()]
            )
        operator, fitted = operator.returns, fitted.returns
        figures = map(with_error, (operator, tuned, fitted, fitted - operator, fitted - tuned))
        texts = [str(each.message) for each in caught if issubclass(each.category, mf.DataWarning)]
        warned = "; ".join(textwrap.shorten(text, 60) for text in texts) or "no"
        rows.append([f"{name} {settings}", *figures, f"{seconds:.1f}", warned])
    print(
        f"## {release}\n\nThe sum of rewards over {STEPS} steps, with its standard error. All "
        f"policies meet the same {len(TESTING)} episodes, which no log and no tuning saw.\n"
    )
    header = ["The operator's rule", "Operator", "Tuned rule", "Controller"]
    print_table([*header, "Less the operator", "Less the tuned rule", "Fit, s", "Warned"], rows)
    print_table(["The log", "Decision", "Discounted gain", "Trusted", "The truth"], verdicts)
    print_table(["The log", "Episodes asked for", "Run", "Decision", "Gain in the trial"], trials)


def report(package: str) -> None:
    try:
        release = f"{package} {version(package)}"
    except PackageNotFoundError:
        sys.exit(f"{package} is not installed.\n\n{__doc__}")
    compare(SIMULATORS[package], release)


if __name__ == "__main__":
    run_tables({package: partial(report, package) for package in SIMULATORS}, __doc__)
