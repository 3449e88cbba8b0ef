"""Small seeded inputs."""

import os
import subprocess
import sys
from functools import partial

import numpy as np

import mf_scale as mf

# For the tests of the iteration over logged rows, and those that only need some quick model.
on_the_log = partial(mf.MFFQI, backup="log")

KERNELS = {
    "features": 16,
    "inner": {"name": "rbf", "lengthscale": 1.5},
    "outer": {"name": "rbf", "lengthscale": 0.7},
    "ridge": 1e-4,
}
FIXED = KERNELS | {"backup": "log"}
CHECKPOINTED = FIXED | {"solver": "cg", "backend": "torch", "device": "cpu", "ridge": 1e-2}


def gaussians(count, agents, width=2, seed=0):
    rng = np.random.default_rng(seed)
    means, spreads = rng.uniform(-1, 1, (count, 1, width)), rng.uniform(0.3, 1, (count, 1, 1))
    return means + spreads * rng.standard_normal((count, agents, width))


def ragged(count, most=60, width=2, seed=0):
    sizes = np.random.default_rng(seed).integers(1, most, count)
    return [
        full[:size] for full, size in zip(gaussians(count, most, width, seed), sizes, strict=True)
    ]


def log(count=90, agents=40, seed=0):
    """Arguments of `Transitions`: three actions shift a crowd that should stay near zero.

    At the default sizes it deserves no warning.
    """
    rng = np.random.default_rng([seed, 1])
    states = gaussians(count, agents, seed=seed)
    actions = rng.integers(3, size=count)
    shifted = 0.8 * states + 0.3 * (actions - 1)[:, None, None]
    return {
        "states": states,
        "actions": actions,
        "rewards": np.exp(-(states**2).sum(axis=2)).mean(axis=1) - 0.05 * (actions != 1),
        "next_states": shifted + 0.2 * rng.standard_normal(states.shape),
    }


def nudged(array, seed):
    """`array` with errors of about the size of float32's rounding."""
    return array * (1 + 1e-7 * np.random.default_rng([seed, 2]).standard_normal(np.shape(array)))


def run_python(*arguments, **options):
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=400,
        **options,
    )


def environment(**changes):
    """A user's, with the default compiler and cache folders."""
    dropped = ("CXX", "KEOPS_CACHE_FOLDER", "NUMBA_CACHE_DIR", "XDG_CACHE_HOME")
    kept = {name: value for name, value in os.environ.items() if name not in dropped}
    return kept | {name: str(value) for name, value in changes.items()}
