"""The comparison on the command line, and the page."""

import base64
import json
from html.parser import HTMLParser
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pandas as pd
import pytest

import mf_scale as mf
from mf_scale.cli import main
from tests import alarms, samples

UP, DOWN, COLUMN = "<script>up()</script>", "_$\\down{$ 冷", "a&b <i>$x^$"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.text = set(), [], ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


@pytest.fixture(scope="module")
def table():
    """Going up earns the column's mean, and going down its negative."""
    rng = np.random.default_rng(0)
    level, is_up = rng.uniform(-100, 100, 300), rng.random(300) < 0.5
    steps = {"run": np.arange(300) // 10, "t": np.arange(300) % 10, "gain": level * (2 * is_up - 1)}
    table = pd.DataFrame(steps | {"act": np.where(is_up, UP, DOWN)}).loc[np.arange(300).repeat(20)]
    return table.assign(
        other=rng.normal(size=6000), **{COLUMN: level.repeat(20) + rng.normal(size=6000)}
    )


def read(table):
    return mf.read_table(
        table, step="t", episode="run", state=["other", COLUMN], action="act", reward="gain"
    )


@pytest.fixture(scope="module")
def model(table):
    return samples.on_the_log(0.5).fit(read(table))


@pytest.mark.filterwarnings("ignore:This evaluation cannot be trusted. The simple rule was made")
def test_the_commands(table, model, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    table.to_csv("log.csv")
    model.save("policy.mf")
    settings = dict(matplotlib.rcParams)
    assert main(["evaluate", "policy.mf", "log.csv", "--save-rule", "rule.mf"]) == 0
    printed = capsys.readouterr().out
    assert printed.startswith("Deploy the learned policy.\nThe learned policy beats the logging")
    assert "It beats every constant action." in printed
    assert "\nthe simple rule " in printed
    assert "This rule beats the logging policy, by " in printed
    words = str(mf.load("rule.mf")).splitlines()
    assert words[0].startswith(f"If the mean of {COLUMN} is ")
    assert all(line in printed for line in words)
    assert main(["predict", "rule.mf", "log.csv", "--out", "done.csv", "--json"]) == 0
    levels = table.groupby(["run", "t"])[COLUMN].mean()
    actions = json.loads(capsys.readouterr().out)["actions"]
    assert np.mean(actions == np.where(levels > 0, UP, DOWN)) > 0.97
    assert pd.read_csv("done.csv").action.tolist() == actions
    assert main(["evaluate", "policy.mf", "log.csv", "--handicap", "900"]) == 0
    assert capsys.readouterr().out.startswith("Do not deploy")
    assert main(["evaluate", "policy.mf", "log.csv", "--save-rule", "policy.mf"]) == 2
    assert "--save-rule policy.mf would overwrite an input" in capsys.readouterr().err
    assert main(["evaluate", "rule.mf", "log.csv"]) == 0
    assert (printed := capsys.readouterr().out).startswith(words[0])
    assert "was made from this log, which may flatter it" in printed
    assert main(["report", "policy.mf", "log.csv", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert result["low"] < 100 < result["high"]  # The mean of |level|, over 1 - gamma.
    assert (len(result["comparisons"]), result["decision"]) == (3, "deploy")
    assert dict(matplotlib.rcParams) == settings
    rule = result["rule"]
    assert rule["text"].splitlines() == words
    assert rule["gain"]["policy"]["low"] < 100 < rule["gain"]["policy"]["high"]
    assert abs(rule["gain_over_rule"]["value"]) < 2

    page = Page(tmp_path / "report.html")
    assert not page.tags & {"script", "i", "link"}
    assert all(text in page.text for text in (result["verdict"], UP, DOWN, f"mean of {COLUMN}"))
    assert all(text in page.text for text in (*words, rule["verdict"]))
    assert "skewness" not in page.text
    assert [link.partition(",")[0] for link in page.links] == ["data:image/svg+xml;base64"] * 7
    pictures = [
        ElementTree.fromstring(base64.b64decode(link.partition(",")[2])) for link in page.links
    ]
    assert all(text in "".join(pictures[2].itertext()) for text in (UP, DOWN, COLUMN))
    assert main(["report", "policy.mf", "log.csv", "--out", "log.csv"]) == 2


def test_the_plots_show_the_data(table, model):
    found = mf.assess(model, read(table))
    first = mf.plots.columns(found).axes[0]
    assert first.get_title() == f"mean of {COLUMN}"
    np.testing.assert_allclose([line.get_xdata()[0] for line in first.lines], [50, -50], atol=12)
    (axes,) = mf.plots.populations(found).axes
    assert axes.get_xlabel() == f"mean of {COLUMN}"
    assert max(axes.get_xticks()) >= 100
    counts = [len(marks.get_offsets()) for marks in axes.collections]
    assert counts == np.unique(model.predict(read(table).states), return_counts=True)[1].tolist()
    logged = [bar.get_width() for bar in mf.plots.coverage(found).axes[0].containers[0]]
    assert logged[0] == pytest.approx((read(table).actions == UP).mean())
    assert mf.plots.values(found).axes[0].lines[0].get_xdata().tolist() == [
        found.learned.low,
        found.learned.high,
    ]
    assert (
        len(mf.plots.convergence(found).axes[0].lines[0].get_xdata())
        == model.summary()["iteration"]["steps"]
    )


def test_bad_news_is_told(table, model):
    found = mf.assess(model, read(table.assign(gain=-table.gain, other=-table.other)))
    assert "is worse than" in found.verdict
    assert "This rule is worse than" in found.rule_verdict
    wrong_way = table.assign(
        act=np.where(table.groupby(["run", "t"])[COLUMN].transform("mean") > 0, DOWN, UP)
    )
    found = mf.assess(model, read(wrong_way))
    assert "cannot tell" in found.verdict
    assert "cannot tell what this rule is worth" in found.rule_verdict


def test_a_log_in_which_nothing_varies(tmp_path):
    states = np.ones((20, 2, 1))
    batch = mf.embed(mf.Transitions(states, [7] * 20, [1.0] * 20, states))
    found = mf.assess(mf.MFFQI(0.5).fit(batch), batch)
    assert found.learned.value == pytest.approx(2)
    found.save(tmp_path / "report.html")
    assert "not clearly better" in (text := Page(tmp_path / "report.html").text)
    assert found.rule is None
    assert "give the log itself to get one" in text


@pytest.mark.parametrize("prepare", [lambda data: data, mf.embed], ids=["log", "batch"])
def test_a_column_of_zeros_and_ones_is_shown_as_a_share(table, prepare, tmp_path):
    table = table.assign(other=np.random.default_rng(0).random(6000) < 0.1)
    data = prepare(log := read(table[table.run < 10]))
    found = mf.assess(samples.on_the_log(0.5).fit(data), data)
    (share,) = (trait for trait in found.sample.traits if "other" in trait.name)
    np.testing.assert_allclose(
        share.values, log.states.means("other")[found.sample.rows], atol=1e-5
    )
    assert (share.name, share.shown(0.05)) == ("share with other", "5%")
    assert (share.shown(-0.0), found.sample.traits[-1].shown(-0.0)) == ("0%", "0")
    (axes, *_) = mf.plots.coverage(found).axes
    assert [*map(axes.xaxis.get_major_formatter(), [-1e-17, 0.025])] == ["0%", "2.5%"]


@alarms.no_signal
def test_of_many_actions_the_best_is_compared_even_if_it_is_rare():
    rng = np.random.default_rng(0)
    actions = np.r_[np.arange(280) % 14, [14] * 12]
    states = rng.normal(size=(len(actions), 30, 1)) + rng.normal(size=(len(actions), 1, 1))
    data = mf.Transitions(states, actions, 3.0 * (actions == 14) + rng.random(len(actions)), states)
    names = [each.name for each in mf.assess(mf.MFFQI(0.0).fit(data), data).values]
    assert "always 14" in names
    assert "always 0" in names


def test_a_handicap_counts_for_the_logging_policy(table):
    log = read(table)
    model = mf.MFFQI(0).fit(log)
    plain, fair = (mf.assess(model, log, handicap=each) for each in (0, 90))
    assert fair.comparisons[0].value == pytest.approx(plain.comparisons[0].value - 90)
    assert fair.rule_gain.value == pytest.approx(plain.rule_gain.value - 90)
    assert (plain.decision, fair.decision) == ("deploy", "do not deploy")
    with pytest.raises(mf.InputError, match="handicap is -1"):
        mf.assess(model, log, handicap=-1)
