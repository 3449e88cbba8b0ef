"""Writes the sample files of a new format version: python -m tests.saved.record"""

import json
from pathlib import Path

import numpy as np

import mf_scale as mf
from mf_scale.learn import job
from mf_scale.runtime.archive import FORMAT_VERSION
from tests import samples, tables

folder = Path(__file__).parent / f"v{FORMAT_VERSION}"
folder.mkdir()  # An existing version's files are never rewritten.

log = samples.log(count=24, agents=6)
hours = np.arange(24.0)
states = mf.Populations(log["states"], context=hours)
data = mf.Transitions(
    states,
    np.array(["down", "hold", "up"])[log["actions"]],
    log["rewards"],
    mf.Populations(log["next_states"], context=hours + 1, allowed=[[1, 1, 0], [1, 1, 1]] * 12),
    hours % 6 == 5,
    episodes=hours // 6,
)
probes = mf.Populations(log["next_states"][:3], context=hours[:3])
expected = {"probes": log["next_states"][:3].tolist(), "context": hours[:3].tolist()}

batch = mf.embed(data, features=8, out=folder / "batch.mf")
for name, model, method in (
    ("policy", mf.MFFQI(0.8, view="moments").fit(batch), "q_values"),
    ("denoised", mf.MFFQI(0.8, view="denoised").fit(batch), "q_values"),
    ("paper", mf.MFFQI(0.8, variant="paper", iterations=9).fit(batch), "q_values"),
    ("exact", mf.MFFQI(0.8, features="exact").fit(data), "q_values"),
    ("deep_sets", mf.MFFQI(0.8, variant="deep_sets", features=12, rank=3).fit(data), "q_values"),
    ("ridge", mf.DistributionRidge(features=8).fit(states, log["rewards"]), "predict"),
    ("embedding", mf.MeanEmbedding(8).fit(states), "transform"),
):
    model.save(folder / f"{name}.mf")
    expected[name] = getattr(model, method)(probes).tolist()

table = tables.frame().assign(zone=lambda each: np.where(each.y > 0, "north", None))
model = mf.MFFQI(0.8, features=8).fit(tables.read(table, state=["x", "zone"], size=True))
model.save(folder / "table.mf")
expected["table_probes"] = table[:9][["t", "x", "zone"]].replace({np.nan: None}).to_dict("list")
decisions = model.decide(expected["table_probes"])
expected["table"] = {name: column.tolist() for name, column in vars(decisions).items()}
(folder / "expected.json").write_text(json.dumps(expected) + "\n")

np.savez(folder / "checkpointed.npz", **log)
job._LEAST_SECONDS = job._WORK_PER_SAVE = 0  # Every step is saved.
model = mf.MFFQI(0.5, **samples.CHECKPOINTED)
model.fit(mf.Transitions(**log), checkpoint=folder / "checkpoint")
