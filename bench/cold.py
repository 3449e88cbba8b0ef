"""The first fit on a machine, which compiles its loops, beside later ones."""

import os
import tempfile
from functools import partial
from unittest.mock import patch

import mf_scale as mf
from bench.common import apart, measured, print_table


def two_fits(n):
    env = mf.envs.make("economy")
    fit = partial(mf.MFFQI(env.gamma, device="cpu").fit, env.sample(n, 200, seed=1))
    return measured(fit)[0], measured(fit)[0]


def report(n):
    print(f"## A first fit\n\nThe economy, with n = {n:,}, N = 200 and all defaults.\n")
    with tempfile.TemporaryDirectory() as folder, patch.dict(os.environ, NUMBA_CACHE_DIR=folder):
        (cold, warm), (cached, _) = (apart(two_fits, n) for _ in range(2))
    header = ["On a new machine, s", "In a new process", "Later", "The first over the last"]
    print_table(header, [[f"{each:.1f}" for each in (cold, cached, warm, cold / warm)]])
