"""Explaining a decision, and naming the column behind a flag."""

import numpy as np
import pandas as pd
import pytest

import mf_scale as mf
from tests import samples

STATE = ["load", "price", "noise", "zone"]


def population(rng, load=500, spread=2, north=0.3, day="weekday", agents=150):
    return pd.DataFrame(
        {
            "load": rng.normal(load, 50, agents),
            "price": rng.normal(10, spread, agents),
            "noise": rng.normal(0, rng.uniform(0.3, 3), agents),
            "zone": np.where(rng.random(agents) < north, "north", "south"),
            "day": day,
        }
    )


@pytest.fixture(scope="module")
def model():
    """Cutting gains (load - 500) / 100 + (spread - 2) / 2 + 2 (north - 0.3), and 1 on a holiday."""
    rng, steps = np.random.default_rng(0), []
    # Even steps in a random order, so that the log's medians are 500, 2 and 0.3.
    traits = rng.permuted(np.linspace([400, 1, 0.1], [600, 3, 0.5], 400), axis=0)
    for step, (load, spread, north) in enumerate(traits):
        is_holiday, cuts = rng.random(2) < [0.2, 0.5]
        gain = (load - 500) / 100 + (spread - 2) / 2 + 2 * (north - 0.3) + is_holiday
        agents = population(rng, load, spread, north, "holiday" if is_holiday else "weekday")
        steps.append(agents.assign(t=step, act="cut" if cuts else "wait", reward=cuts * gain))
    names = {"step": "t", "state": STATE, "context": "day", "action": "act", "reward": "reward"}
    return mf.MFFQI(0, features=32).fit(mf.read_table(pd.concat(steps), **names))


@pytest.mark.parametrize(
    ("changes", "action", "driver", "value", "typical", "effect"),
    [
        ({"load": 570}, "cut", ("load", "level"), 570, 500, 0.7),
        ({"spread": 1.2}, "wait", ("price", "spread"), 1.2, 2, 0.4),
        ({"north": 0.48}, "cut", ("zone", "share"), 0.48, 0.3, 0.36),
        ({"day": "holiday"}, "cut", ("day", "context"), 1, 0.2, 0.8),
    ],
)
def test_the_true_cause_comes_first(model, changes, action, driver, value, typical, effect):
    found = model.explain(population(np.random.default_rng(1), **changes, agents=4000))
    first = found.drivers[0]
    assert (found.action, first.column.partition("=")[0], first.trait) == (action, *driver)
    shares = (first.value, first.typical)
    shares = 1 - np.array(shares) if first.column == "zone=south" else shares
    assert shares == pytest.approx((value, typical), rel=0.06, abs=0.04)
    assert first.effect == pytest.approx(effect, abs=0.15)
    assert first.column in str(found).splitlines()[1]
    assert all(abs(each.effect) < 0.05 for each in found.drivers if each.column == "noise")


def test_an_array_is_explained_within_its_mask(probes):
    log = samples.log() | {"actions": np.arange(len(samples.log()["rewards"])) % 3}
    model = mf.MFFQI(0.5, **samples.FIXED, q_bounds=None).fit(mf.Transitions(**log))
    q = model.q_values(probes[:1])[0]
    found = model.explain(probes[0], allowed=q < q.max())
    assert (found.action, found.margin) == (
        q.argsort()[-2],
        pytest.approx(np.diff(np.sort(q))[-2], abs=1e-4),
    )
    with pytest.raises(mf.InputError, match="one population"):
        model.explain(probes)


@pytest.mark.parametrize(("column", "value"), [("noise", 0.0), ("price", 10.0), ("zone", "north")])
def test_a_flag_names_a_column_that_is_stuck(model, column, value):
    usual = [population(rng) for rng in map(np.random.default_rng, range(10))]
    assert set(model.decide(usual).column) == {""}
    found = model.decide([each.assign(**{column: value}) for each in usual])
    assert found.flagged.all()
    assert {name.partition("=")[0] for name in found.column} == {column}
