"""Writes the sample files of a new format version: python -m tests.saved.record"""

import json
import signal
from contextlib import suppress
from itertools import count
from pathlib import Path
from unittest.mock import patch

import numpy as np

import mf_scale as mf
from mf_scale.fqi import bellman
from mf_scale.storage.migrate import FORMAT_VERSION
from tests import sample_table, samples
from tests.saved import cases


def write_logs(folder):
    log, hours = samples.log(count=24, agents=6), np.arange(24.0)
    details = {
        "actions": np.array(["down", "hold", "up"])[log["actions"]],
        "terminals": hours % 6 == 5,
        "episodes": hours // 6,
        "states_context": hours,
        "next_states_context": hours + 1,
        "next_states_allowed": [[1, 1, 0], [1, 1, 1]] * 12,
    }
    np.savez(folder / "log.npz", **log | details)
    table = sample_table.frame()
    table.assign(
        y=table.y.where(table.index % 7 > 0),
        zone=np.where(table.y > 0, "north", "south"),
        price=table.t % 3 + table.run / 2,
        size=1 + table.index % 2,
        may_heat=(table.act == "heat") | (table.t % 2 == 0),
    ).to_csv(folder / "log.csv", index=False)


def stop_fit(options, data, checkpoint):
    """Press Ctrl-C during the third step after tuning."""
    targets, calls = bellman.Bellman.targets, count(1)

    def interrupting(self, next_q):
        if (checkpoint / "fit" / "setting.mf").exists() and next(calls) == 4:
            signal.raise_signal(signal.SIGINT)
        return targets(self, next_q)

    with patch.object(bellman.Bellman, "targets", interrupting), suppress(KeyboardInterrupt):
        cases.policy(options).fit(data, checkpoint=checkpoint)
    assert (checkpoint / "fit" / "iteration.mf").exists()


def record(folder):
    (folder / "models").mkdir(parents=True)  # A version's files are never written twice.
    (folder / "batches").mkdir()
    write_logs(folder)
    answers = {}
    for name, (kind, options, source) in cases.MODELS.items():
        model = cases.fit(folder, kind, options, source)
        model.save(folder / "models" / f"{name}.mf")
        answers[f"models/{name}"] = cases.answers(folder, model, source)
    for name, (options, source) in cases.BATCHES.items():
        out = folder / "batches" / f"{name}.mf"
        mf.embed(cases.read(folder, source), **cases.SMALL | options, out=out)
    for name, (options, source) in cases.STOPPED_FITS.items():
        data = cases.read(folder, source)
        stop_fit(options, data, folder / "fits" / name)
        answers[f"fits/{name}"] = cases.answers(folder, cases.policy(options).fit(data), source)
    for name, options in cases.STOPPED_EMBEDDINGS.items():
        checkpoint = folder / "embeddings" / name
        mf.embed(cases.read(folder, "arrays"), **cases.SMALL | options, checkpoint=checkpoint)
        max(checkpoint.glob("embedding/populations-*")).unlink()
    (folder / "answers.json").write_text(json.dumps(answers) + "\n")


if __name__ == "__main__":
    record(Path(__file__).parent / f"v{FORMAT_VERSION}")
