"""Writes the sample files of a new format version: python -m tests.saved.record"""

import json
import shutil
import signal
import sys
import warnings
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import numpy as np

import mf_scale as mf
from mf_scale.fqi import bellman
from mf_scale.parallel import job
from mf_scale.storage.migrate import FORMAT_VERSION
from tests import remembering, sample_table, samples
from tests.control import roads
from tests.coverage import test_habit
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


def write_further_logs(folder):
    """Their states are rounded, so that they compress well."""
    rng = np.random.default_rng(0)

    def save(name, populations, actions, rewards, **more):
        states, after = (np.float32(np.round(8 * each) / 8)[..., None] for each in populations)
        log = {"states": states, "actions": actions, "rewards": rewards, "next_states": after}
        np.savez_compressed(folder / f"{name}.npz", **log | more)

    def crowds(means, agents):
        return means[..., None] + 0.3 * rng.normal(size=(*means.shape, agents))

    # The crowd should follow a goal, which is the context.
    means, goals, up = rng.uniform(-2, 2, 240), rng.uniform(-1, 1, 240), rng.integers(2, size=240)
    means = np.stack([means, means + 0.6 * up - 0.3])
    context = {"states_context": goals, "next_states_context": goals}
    save("crowds", crowds(means, 25), up, -((means[1] - goals) ** 2), **context)

    # A share of the agents is in two camps, which neither the mean nor the spread shows.
    shares = rng.uniform(0, 1, 240)
    shares = np.stack([shares, 0.7 * shares + 0.3 * up])
    noise = rng.normal(size=(2, 240, 100))
    camps = np.where(rng.random(noise.shape) < shares[..., None], np.sign(noise), noise)
    save("shapes", camps, up, -((shares[1] - 0.5) ** 2))

    means, levers = rng.uniform(-1, 1, 40), np.c_[rng.random(40), rng.integers(2, size=40)]
    means = np.stack([means, means + levers @ [0.5, -0.5]])
    save("levers", crowds(means, 6), levers, -(means[1] ** 2))

    cars = roads.table(steps=24, agents=20)
    cars.assign(x=(cars.x > 0.5) * 1).round(2).to_csv(folder / "agents.csv", index=False)


@contextmanager
def stopping(checkpoint):
    """Press Ctrl-C during the third step after tuning."""
    targets, calls = bellman.Bellman.targets, count(1)

    def interrupting(self, next_q):
        if (checkpoint / "fit" / "setting.mf").exists() and next(calls) == 4:
            signal.raise_signal(signal.SIGINT)
        return targets(self, next_q)

    with patch.object(bellman.Bellman, "targets", interrupting), suppress(KeyboardInterrupt):
        yield
    assert (checkpoint / "fit" / "iteration.mf").exists()


def stop_fit(options, data, checkpoint):
    with stopping(checkpoint):
        cases.policy(options).fit(data, checkpoint=checkpoint)


def record_model(folder, name):
    kind, options, source = cases.MODELS[name]
    with cases.sized_for(name):
        model = cases.fit(folder, kind, options, source)
    model.save(folder / "models" / f"{name}.mf")
    return cases.answers(folder, model, source)


def record_batch(folder, name):
    options, source = cases.BATCHES[name]
    out = folder / "batches" / f"{name}.mf"
    mf.embed(cases.read(folder, source), **cases.SMALL | options, out=out)


def record_stopped_fit(folder, name):
    """Fits without a Bellman step are left as they were just before their end."""
    kind, _, source = case = cases.STOPPED_FITS[name]
    checkpoint = folder / "fits" / name
    every_step = patch.multiple(job, _LEAST_SECONDS=0, _WORK_PER_SAVE=0)
    with cases.sized_for(name):
        with stopping(checkpoint) if kind == "MFFQI" else every_step:
            cases.fit(folder, *case, checkpoint=checkpoint)
        (checkpoint / "control" / "plan.mf").unlink(missing_ok=True)
        return cases.answers(folder, cases.fit(folder, *case), source)


def record_controllers(folder):
    """Each has taken two steps. The answers are those of the third."""
    (folder / "controllers").mkdir()
    leaning = test_habit.fit(test_habit.by_sign, 0.3, rows=200)
    assert leaning.fitted_.function.pessimism.habit
    answers = {}
    for name, model in {"memory": remembering.of_arrays(), "habit": leaning}.items():
        controller = model.controller()
        for step in range(2):
            cases.controller_answers(controller, name, step)
        controller.save(folder / "controllers" / f"{name}.mf")
        answers[f"controllers/{name}"] = cases.controller_answers(controller, name, 2)
    return answers


def record_rules(folder):
    """Each is made from a saved model, so they can be added to a folder that exists."""
    (folder / "rules").mkdir()
    answers = {}
    for name, source in cases.RULES.items():
        model = mf.load(folder / "models" / f"{name}.mf")
        rule = mf.assess(model, cases.read(folder, source)).rule
        rule.save(folder / "rules" / f"{name}.mf")
        answers[f"rules/{name}"] = cases.rule_answers(folder, rule, source)
    return answers


def record(folder):
    (folder / "models").mkdir(parents=True)
    (folder / "batches").mkdir()
    write_logs(folder)
    write_further_logs(folder)
    answers = {f"models/{name}": record_model(folder, name) for name in cases.MODELS}
    answers |= record_controllers(folder) | record_rules(folder)
    for name in cases.BATCHES:
        record_batch(folder, name)
    for name, case in cases.BATCH_FITS.items():
        answers[f"fits/{name}"] = cases.answers(folder, cases.fit(folder, *case), case[2])
    answers |= {f"fits/{name}": record_stopped_fit(folder, name) for name in cases.STOPPED_FITS}
    for name, options in cases.STOPPED_EMBEDDINGS.items():
        checkpoint = folder / "embeddings" / name
        mf.embed(cases.read(folder, "arrays"), **cases.SMALL | options, checkpoint=checkpoint)
        max(checkpoint.glob("embedding/populations-*")).unlink()
    (folder / "answers.json").write_text(json.dumps(answers) + "\n")


if __name__ == "__main__":
    target = Path(__file__).parent / f"v{FORMAT_VERSION}"
    if target.exists():
        sys.exit(f"{target} exists. Delete it only if that format has not been released.")
    warnings.simplefilter("ignore", mf.DataWarning)  # These logs are meant to be tiny.
    with TemporaryDirectory() as scratch:  # A run that fails leaves nothing behind.
        record(Path(scratch, "samples"))
        shutil.move(Path(scratch, "samples"), target)
