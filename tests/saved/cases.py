"""One small case of everything that can be stored. `record.py` saves them, and the tests open them."""

import numpy as np
import pandas as pd

import mf_scale as mf

SMALL = {"features": 8, "device": "cpu"}
GIVEN = {"view": "raw", "rank": 3, "outer": {"name": "matern32", "lengthscale": 0.5}, "ridge": 1e-3}

# Each entry names the estimator, its options, and the data that it is fitted on.
MODELS = {
    "defaults": ("MFFQI", {}, "arrays"),
    "moments": ("MFFQI", {"view": "moments", "inner": "rbf", "outer": "matern52"}, "arrays"),
    "denoised": ("MFFQI", {"view": "denoised", "inner": "matern12", "outer": "rbf"}, "arrays"),
    "raw": ("MFFQI", {"view": "raw", "inner": "matern32", "outer": "matern12"}, "arrays"),
    "unprojected": ("MFFQI", {"rank": None, "inner": "matern52", "outer": "linear"}, "arrays"),
    "relu": ("MFFQI", {"inner": "relu", "pessimism": 0, "dtype": "float64"}, "arrays"),
    "exact": ("MFFQI", {"features": "exact"}, "arrays"),
    "paper": ("MFFQI", {"variant": "paper", "iterations": 9, "initial_q": [0, 1, 2]}, "arrays"),
    "deep_sets": (
        "MFFQI",
        {"variant": "deep_sets", "features": 12, "ridge": 0.1, "rank": 3},
        "arrays",
    ),
    "cg": ("MFFQI", GIVEN | {"solver": "cg", "q_bounds": (None, 7)}, "arrays"),
    "nystrom": ("MFFQI", GIVEN | {"centers": 16}, "arrays"),
    "nystrom_keops": ("MFFQI", GIVEN | {"centers": 16, "backend": "keops"}, "arrays"),
    "table": ("MFFQI", {}, "table"),
    "ridge": ("DistributionRidge", {}, "arrays"),
    "ridge_paper": ("DistributionRidge", {"variant": "paper", "solver": "cg"}, "arrays"),
    "ridge_table": ("DistributionRidge", {"centers": 16}, "table"),
    "embedding": ("MeanEmbedding", {}, "arrays"),
    "embedding_table": ("MeanEmbedding", {"inner": "relu"}, "table"),
}
# The options of `mf.embed`, and its data.
BATCHES = {
    "fourier": ({}, "arrays"),
    "relu": ({"inner": "relu"}, "arrays"),
    "exact": ({"features": "exact"}, "arrays"),
    "table": ({}, "table"),
}
# The options of an `MFFQI` fit that was stopped after a few steps, and its data.
STOPPED_FITS = {
    name: MODELS[name][1:]
    for name in ("defaults", "exact", "paper", "deep_sets", "cg", "nystrom_keops", "table")
} | {f"batch_{name}": (GIVEN | {"features": "auto"}, f"batches/{name}.mf") for name in BATCHES}
# The options of an `mf.embed` call that was stopped after one of its two shards.
STOPPED_EMBEDDINGS = {name: BATCHES[name][0] for name in ("fourier", "relu")}


def read(folder, source):
    if source.endswith(".mf"):
        return mf.load(folder / source)
    if source == "arrays":
        return mf.Transitions.from_chunks(folder / "log.npz")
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


def fit(folder, kind, options, source):
    data = read(folder, source)
    if kind == "MFFQI":
        return policy(options).fit(data)
    return getattr(mf, kind)(**SMALL | options).fit(data.states, data.rewards)


def policy(options):
    return mf.MFFQI(0.8, **SMALL | options)


def answers(folder, model, source):
    """What a model says about a few logged populations, as lists."""
    if "table" in source:
        probes = pd.read_csv(folder / "log.csv")[:20]
    else:
        probes = read(folder, "arrays").next_states[:5]
    if isinstance(model, mf.MFFQI):
        found = {"q_values": model.q_values(probes)} | vars(model.decide(probes))
    else:
        found = {"values": getattr(model, "predict", getattr(model, "transform", None))(probes)}
    return {name: np.asarray(column).tolist() for name, column in found.items()}
