"""A small log in shards, and a fit of it, for the tests of ranks and of checkpoints."""

from pathlib import Path

import numpy as np

import mf_scale as mf
from mf_scale import route
from mf_scale.embedding import pruning
from mf_scale.fqi import warm_start
from mf_scale.ridge import plan
from tests import samples

PROBES = samples.gaussians(20, 20, seed=99)


def write_shards(folder, counts=(150, 20, 90, 40)):
    """Uneven, and the second lacks an action."""
    Path(folder).mkdir(exist_ok=True)
    for number, count in enumerate(counts):
        log = samples.log(count, seed=number)
        if number == 1:
            log["actions"] = np.minimum(log["actions"], 1)
        np.savez(Path(folder, f"part{number}.npz"), **log)
    return folder


def fit(source, checkpoint=None, **options):
    """The Q-values and the summary. Tuning one view takes a third as long as choosing one."""
    data = mf.Transitions.from_chunks(source) if isinstance(source, Path) else source()
    options = {"gamma": 0.9, "features": 32, "view": "raw", "backend": "torch"} | options
    model = samples.on_the_log(device="cpu", **options).fit(data, checkpoint=checkpoint)
    return model.q_values(PROBES), model.summary()


def shorten_long_logs(monkeypatch):
    """A log of a thousand rows is then pruned, and solved in two levels."""
    monkeypatch.setattr(route, "LONG", 1000)
    monkeypatch.setattr(pruning, "_HELD_OUT", 200)
    monkeypatch.setattr(plan, "LONG", 1000)
    monkeypatch.setattr(warm_start, "LONG", 1000)
    monkeypatch.setattr(warm_start, "_SAMPLED", 300)
