"""The price of random features: error against D, beside the exact inner kernel."""

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from scipy.spatial.distance import cdist

import mf_scale as mf
from bench.claims.drawing import THEORY, add_legend, curve, panels
from bench.claims.estimates import mean_and_error, slope_and_error
from bench.claims.populations import sampled
from bench.claims.records import Row
from bench.claims.scoring import Probes, regret
from bench.common import print_table
from bench.peers import dense

EXACT = "exact"
_COMPARED = 32  # Populations whose inner products are checked.
_ERRORS = {
    "product_error": "Error of inner products",
    "from_exact": "Q from the exact kernel's",
    "q_error": "Q error",
    "regret": "Regret",
}


class Plan(NamedTuple):
    """The exact kernel pairs each agent that it scores with each logged one, so all is small."""

    problems: tuple[str, ...] = ("herding", "economy")
    seeds: tuple[int, ...] = (1, 2, 3)
    features: tuple[int, ...] = (8, 32, 128, 512)
    n: int = 128
    agents: int = 32
    episodes: int = 32


FULL, QUICK = Plan(), Plan(("epidemic",), (1,), (8, 32), n=8, agents=4, episodes=2)


def exact_products(populations: np.ndarray, lengthscale: list[float]) -> np.ndarray:
    """The mean of the RBF kernel over all pairs of agents, for each pair of populations."""
    count, agents, columns = populations.shape
    points = populations.reshape(-1, columns).astype(np.float64) / lengthscale
    kernel = np.exp(-cdist(points, points, "sqeuclidean") / 2)
    return kernel.reshape(count, agents, count, agents).mean(axis=(1, 3))


def measure(plan: Plan) -> Iterator[Row]:
    for problem, seed in product(plan.problems, plan.seeds):
        env = mf.envs.make(problem)
        log, probes = env.sample(plan.n, plan.agents, seed), Probes(env, 32, seed, agents=256)
        # Tuned once, so that the fits differ only in their features.
        finest = max(plan.features)
        tuned = mf.MFFQI(env.gamma, variant="paper", features=finest, inner="rbf", seed=seed)
        settings, q = tuned.fit(log).settings_, {}
        for features in (EXACT, *plan.features):
            model = mf.MFFQI(**settings | {"features": features}).fit(log)
            q[features] = model.q_values(probes.populations)
            row = {
                "problem": problem,
                "seed": seed,
                "features": features,
                "q_error": probes.distance(q[features], probes.truth),
                "regret": regret(env, model, sampled(env, plan.agents, seed), plan.episodes, seed),
            }
            if features != EXACT:
                row["product_error"] = _product_error(log, features, settings["inner"], seed)
                row["from_exact"] = probes.distance(q[features], q[EXACT])
            yield row


def _product_error(log: mf.Transitions, features: int, inner: dict, seed: int) -> float:
    populations = dense(log.states)[:_COMPARED]
    vectors = mf.MeanEmbedding(features, inner=inner, seed=seed).fit_transform(populations)
    errors = vectors @ vectors.T - exact_products(populations, inner["lengthscale"])
    return float(np.sqrt(np.mean(errors**2)))


def report(rows: pd.DataFrame) -> Figure:
    is_exact = rows.features == EXACT
    exact, random = rows[is_exact], rows[~is_exact].astype({"features": int})
    figure, (line,) = panels(1, len(_ERRORS))
    table = []
    for axes, (error, name) in zip(line, _ERRORS.items(), strict=True):
        for colour, (problem, own) in enumerate(random.groupby("problem", sort=False)):
            curve(axes, own, "features", error, problem, color=f"C{colour}")
            cells = [mean_and_error(runs, 4) for _, runs in own.groupby("features")[error]]
            reference = exact[exact.problem == problem][error].dropna()
            if len(reference):
                axes.axhline(reference.mean(), **THEORY | {"color": f"C{colour}"})
            cells.append(mean_and_error(reference, 4) if len(reference) else "")
            table.append([name, problem, *cells, slope_and_error(own, error, "features")])
        scale = "linear" if exact[error].notna().any() else "log"  # Log for what tends to zero.
        axes.set(title=name, xscale="log", yscale=scale, xlabel="Features, D")
    line[-1].plot([], label="the exact kernel", **THEORY)
    sizes = [f"D = {size:,}" for size in sorted(random.features.unique())]
    print_table(["Error", "Problem", *sizes, "Exact", "Slope"], table)
    add_legend(figure)
    return figure
