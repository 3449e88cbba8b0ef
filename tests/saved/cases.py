"""One small case of everything that can be stored. `record.py` saves them, and the tests open them."""

from contextlib import ExitStack
from unittest.mock import patch

import numpy as np
import pandas as pd
from gpytorch.kernels import LinearKernel, RQKernel
from gymnasium.spaces import Box, Discrete, Tuple

import mf_scale as mf
from mf_scale import route
from mf_scale.embedding import pruning

SMALL = {"features": 8, "device": "cpu"}
LOG, DYNAMICS = {"backup": "log"}, {"backup": "dynamics"}
GIVEN = {"view": "raw", "rank": 3, "outer": {"name": "matern32", "lengthscale": 0.5}, "ridge": 1e-3}
LEVERS = {"action_space": Tuple([Box(0, 1, (1,), float), Discrete(2)])}
_SWITCH = {"action_space": Discrete(2), "view": "latent", "rank": 1}

# The options of fits on the logged rows of "arrays".
_ON_THE_LOG = {
    "moments": {"view": "moments", "inner": "rbf", "outer": "matern52"},
    "denoised": {"view": "denoised", "inner": "matern12", "outer": "rbf"},
    "raw": {"view": "raw", "inner": "matern32", "outer": "matern12"},
    "unprojected": {"rank": None, "inner": "matern52", "outer": "linear"},
    "relu": {"inner": "relu", "pessimism": 0, "dtype": "float64"},
    "exact": {"features": "exact"},
    "paper": {"variant": "paper", "iterations": 9, "initial_q": [0, 1, 2]},
    "deep_sets": {"variant": "deep_sets", "features": 12, "ridge": 0.1, "rank": 3},
    "cg": GIVEN | {"solver": "cg", "q_bounds": (None, 7)},
    "nystrom": GIVEN | {"centers": 16},
    "nystrom_keops": GIVEN | {"centers": 16, "backend": "keops"},
    "horizon": GIVEN | {"horizon": 5},
    "given_ridge": {"ridge": 0.01},
    "long_lean": {"view": "denoised"},
}
# Each entry names the estimator, its options, and the data that it is fitted on.
MODELS = {name: ("MFFQI", LOG | options, "arrays") for name, options in _ON_THE_LOG.items()} | {
    "defaults": ("MFFQI", {}, "arrays"),
    "table": ("MFFQI", LOG, "table"),
    "levers": ("MFFQI", LOG | LEVERS, "levers"),
    "long_pruned": ("MFFQI", LOG | {"view": "pruned", "features": 128, "centers": 16}, "crowds"),
    "latent_context": ("MFFQI", DYNAMICS, "crowds"),
    "latent_embedding": ("MFFQI", DYNAMICS | {"features": 16}, "shapes"),
    "latent_horizon": ("MFFQI", DYNAMICS | _SWITCH | {"horizon": 5, "features": 16}, "shapes"),
    "ridge": ("DistributionRidge", {}, "arrays"),
    "ridge_paper": ("DistributionRidge", {"variant": "paper", "solver": "cg"}, "arrays"),
    "ridge_table": ("DistributionRidge", {"centers": 16}, "table"),
    "ridge_sets": ("DistributionRidge", {"by": "t"}, "table_of_sets"),
    "classifier": ("DistributionClassifier", {}, "arrays"),
    "rows": ("KernelRidge", {"solver": "cg"}, "rows"),
    "rows_nystrom": ("KernelRidge", {"kernel": "rbf", "centers": 8}, "rows"),
    "rows_gpytorch": ("KernelRidge", {"kernel": RQKernel() + LinearKernel()}, "rows"),
    "control": ("MeanFieldControl", {"costs": {"fast": 1}, "budget": 0.4}, "agents"),
    "embedding": ("MeanEmbedding", {}, "arrays"),
    "embedding_table": ("MeanEmbedding", {"inner": "relu"}, "table"),
}
# The models that simple rules are made from, and their data.
RULES = {name: MODELS[name][2] for name in ("table", "levers", "latent_context")}
# The options of `mf.embed`, and its data.
BATCHES = {
    "fourier": ({}, "arrays"),
    "relu": ({"inner": "relu"}, "arrays"),
    "exact": ({"features": "exact"}, "arrays"),
    "table": ({}, "table"),
    "crowds": ({}, "crowds"),
}
BATCH_FITS = {
    f"batch_{name}": ("MFFQI", LOG | GIVEN | {"features": "auto"}, f"batches/{name}.mf")
    for name in ("fourier", "relu", "exact", "table")
}
# Fits that were stopped before their end, in the form of `MODELS`.
STOPPED_FITS = {
    name: (MODELS | BATCH_FITS)[name]
    for name in (
        *("exact", "paper", "deep_sets", "cg", "nystrom_keops", "table", "horizon", "levers"),
        *("long_lean", "latent_context", "latent_horizon", "ridge_paper", "rows", "control"),
        "batch_table",
    )
}
# The options of an `mf.embed` call that was stopped after one of its two shards.
STOPPED_EMBEDDINGS = {name: BATCHES[name][0] for name in ("fourier", "relu")}


def read(folder, source):
    if source.endswith(".mf"):
        return mf.load(folder / source)
    if source in ("arrays", "rows"):
        return mf.Transitions.from_chunks(folder / "log.npz")
    if source == "table_of_sets":
        return pd.read_csv(folder / "log.csv").query("run == 0")[["t", "x", "zone", "gain"]]
    if source == "agents":
        return mf.read_table(
            folder / "agents.csv", step="day", agent="car", state="x", action="road", reward="gain"
        )
    if source != "table":
        return mf.Transitions.from_chunks(folder / f"{source}.npz")
    return mf.read_table(
        folder / "log.csv",
        step="t",
        state=["x", "y", "zone"],
        action="act",
        reward="gain",
        episode="run",
        context="price",
        weight="size",
        allowed={"heat": "may_heat"},
        size=True,
    )


def sized_for(name):
    """A context in which the log of a case whose name begins with "long" counts as long."""
    stack = ExitStack()
    if name.startswith("long"):
        stack.enter_context(patch.object(route, "LONG", 20))
        stack.enter_context(patch.object(pruning, "_HELD_OUT", 50))
    return stack


def fit(folder, kind, options, source, **job):
    data = read(folder, source)
    if kind == "MFFQI":
        return policy(options).fit(data, **job)
    if kind == "MeanFieldControl":
        return mf.MeanFieldControl(0.5, **{"device": "cpu"} | options).fit(data, **job)
    if kind == "KernelRidge":
        return mf.KernelRidge(**{"device": "cpu"} | options).fit(_rows(folder), data.rewards, **job)
    model = getattr(mf, kind)(**SMALL | options)
    if source == "table_of_sets":
        return model.fit(data.dropna(), "gain", **job)
    targets = data.actions if kind == "DistributionClassifier" else data.rewards
    return model.fit(data.states, targets, **job)


def policy(options):
    return mf.MFFQI(0.8, **SMALL | options)


def answers(folder, model, source):
    """What a model says about a few logged populations, as lists."""
    if "table" in source or source == "agents":
        probes = pd.read_csv(folder / ("agents.csv" if source == "agents" else "log.csv"))[:20]
    else:
        probes = read(folder, "arrays" if source.endswith(".mf") else source).next_states[:5]
    if isinstance(model, mf.MFFQI):
        found = {"q_values": model.q_values(probes)} | vars(model.decide(probes))
        if model.horizon:
            found["last_q_values"] = model.q_values(probes, steps_left=1)
    elif isinstance(model, mf.KernelRidge):
        values, deviations = model.predict(_rows(folder)[:5] + 0.1, return_std=True)
        found = {"values": values, "deviations": deviations}
    else:
        method = next(k for k in ("predict_proba", "predict", "transform") if hasattr(model, k))
        found = {"values": getattr(model, method)(probes)}
    return {name: np.asarray(column).tolist() for name, column in found.items()}


def rule_answers(folder, rule, source):
    probes = pd.read_csv(folder / "log.csv") if source == "table" else read(folder, source).states
    return {"text": str(rule), "action": rule.predict(probes)[:20].tolist()}


def controller_answers(controller, name, step):
    means = np.sin(np.arange(4) + step)[:, None, None]
    populations = means + np.linspace(-0.5, 0.5, 40).reshape(-1, 2 if name == "memory" else 1)
    found = controller.decide(populations)
    return {key: column.tolist() for key, column in vars(found).items()}


def _rows(folder):
    return np.load(folder / "log.npz")["states"].mean(axis=1)
