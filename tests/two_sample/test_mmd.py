"""The discrepancy between two samples, and the test that is built on it."""

import gpytorch
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from scipy import stats
from sklearn.metrics.pairwise import polynomial_kernel, rbf_kernel

import mf_scale as mf
from mf_scale.two_sample import samples

RBF = {"name": "rbf", "lengthscale": 2.0}


def normal(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape)


def by_definition(kernel, x, y):
    within = (kernel(each)[~np.eye(len(each), dtype=bool)].mean() for each in (x, y))
    return sum(within) - 2 * kernel(x, y).mean()


def test_the_estimate_is_the_u_statistic():
    x, y = normal(0, 70, 3), normal(1, 50, 3) + 0.5
    expected = by_definition(lambda *both: rbf_kernel(*both, gamma=1 / 8), x, y)
    assert mf.mmd(x, torch.tensor(y), kernel=RBF) == pytest.approx(expected, rel=1e-10)
    assert mf.mmd(x, y, kernel=RBF, method="features") == pytest.approx(expected, rel=0.05)
    cubic = gpytorch.kernels.PolynomialKernel(3).double()
    expected = by_definition(lambda *both: polynomial_kernel(*both, gamma=1, coef0=np.log(2)), x, y)
    assert mf.mmd(x, y, kernel=cubic) == pytest.approx(expected, rel=1e-10)


@pytest.mark.parametrize("method", ["exact", "features"])
@pytest.mark.parametrize("shift", [0, 1])
def test_the_estimate_is_unbiased(method, shift):
    """For two unit Gaussians, the discrepancy has a closed form."""
    truth = 2 * (4 / 6) ** 0.5 * (1 - np.exp(-(shift**2) / 12))
    found = [
        mf.mmd(
            normal(seed, 12), normal(seed + 999, 9) + shift, kernel=RBF, method=method, seed=seed
        )
        for seed in range(150)
    ]
    assert abs(np.mean(found) - truth) < 3 * stats.sem(found) < 0.035


def test_the_default_kernel_ignores_units():
    x, y = normal(0, 200, 2), normal(1, 200, 2) + 0.3
    assert mf.mmd(x * [1e6, 1e-3] + 7, y * [1e6, 1e-3] + 7) == pytest.approx(mf.mmd(x, y), rel=1e-6)


@pytest.mark.parametrize(("first", "second"), [(40, 40), (6, 1500), (700, 300)])
def test_the_level_holds_for_sorted_skewed_and_tied_data(first, second):
    def draw(rng, count):
        rows = np.column_stack(
            [rng.lognormal(0, 2, count), rng.random(count) < 0.1, np.ones(count)]
        )
        return rows[rows[:, 0].argsort()]

    found = [
        mf.mmd_test(draw(rng, first), draw(rng, second), permutations=49, seed=seed).p_value
        for seed, rng in enumerate(map(np.random.default_rng, range(50)))
    ]
    assert stats.kstest(np.array(found) - 0.01, "uniform").pvalue > 0.01


def test_the_columns_that_differ_are_named():
    x, y = (pd.DataFrame(normal(seed, 500, 20)).add_prefix("c") for seed in (0, 1))
    y = y.assign(c3=y.c3 * 1.6, c11=y.c11 + 1)
    result = mf.mmd_test(x, y[y.columns[::-1]], permutations=199)
    assert (result.p_value, result.columns) == (1 / 200, ["c11", "c3"])
    assert result.statistic == pytest.approx(mf.mmd(x, y), rel=0.5)


def test_a_change_in_dependence_alone_is_found():
    x, y = normal(0, 400, 2), normal(1, 400, 2)
    y[:, 1] = np.abs(y[:, 1]) * np.sign(y[:, 0])
    result = mf.mmd_test(x, y, permutations=199)
    assert (result.p_value, result.columns) == (1 / 200, [])


def test_a_small_change_in_every_spread_is_found():
    assert (
        mf.mmd_test(normal(0, 400, 50), 1.05 * normal(1, 400, 50), permutations=199).p_value < 0.01
    )


@pytest.mark.parametrize("usual", [0, 1])
def test_a_column_that_leaves_its_usual_value_is_named(usual):
    x, y = (pd.DataFrame({10: normal(count, count), 20: usual}) for count in (5000, 400))
    y.loc[:39, 20] = 1 - usual
    assert mf.mmd_test(x, y, permutations=199).columns == [20]


def test_constant_samples_do_not_differ():
    assert mf.mmd_test(np.ones((600, 2)), np.ones((45, 2)), permutations=19).p_value == 1


def test_chunks_and_files_give_the_result_of_arrays(tmp_path, monkeypatch):
    monkeypatch.setattr(samples, "_NUMBERS_AT_ONCE", 500)
    x, y = normal(0, 900, 2), (normal(1, 700, 2) + np.array([0, 0.4])).round(6)
    np.save(tmp_path / "x.npy", x)
    pd.DataFrame(y).to_csv(tmp_path / "y.csv", index=False)
    with pd.read_csv(tmp_path / "y.csv", chunksize=64) as chunks:
        found = mf.mmd_test(np.load(tmp_path / "x.npy", mmap_mode="r"), chunks, permutations=99)
    assert found == mf.mmd_test(x, y, permutations=99)
    assert found.columns == [1]


@pytest.mark.parametrize(
    ("y", "message"),
    [
        (normal(0, 9, 3), "y has 3"),
        (normal(0, 1, 2), "fewer than two rows"),
        (pd.DataFrame({0: 1, 1: pd.date_range("2024", periods=9)}), "column 1 of y holds dates"),
        (iter([]), "no chunks"),
    ],
)
def test_bad_input_is_explained(y, message):
    with pytest.raises(mf.InputError, match=message):
        mf.mmd_test(normal(0, 9, 2), y)


def p_value(x, y, **options):
    return mf.mmd_test(x, y, permutations=199, **options).p_value


@pytest.mark.parametrize(
    "copy",
    [
        lambda x: x.astype(np.float32),
        lambda x: x.astype(np.float32).astype(float),
        lambda x: pd.DataFrame(x).astype({0: np.float16, 2: np.float32}),
        lambda x: torch.tensor(x).bfloat16(),
        lambda x: x + 0.7 - 0.7,
        lambda x: np.column_stack([x[:, :2].round(7), x[:, 2]]),
    ],
)
def test_rounding_is_no_difference(copy):
    x = np.random.default_rng(0).integers([1, 0, 1], [6, 3, 2], size=(200, 3)) / [10, 3, 10]
    result = mf.mmd_test(x, copy(x), permutations=99)
    assert min(result.p_value, *result.column_p_values.values()) > 0.9
    assert mf.mmd(copy(x), x) == pytest.approx(mf.mmd(x, x), abs=1e-3)


def test_a_shift_that_float32_would_lose_is_found():
    x, y = 1e10 + normal(0, 200, 2), 1e10 + normal(1, 200, 2) + [0, 1]
    assert mf.mmd_test(x, y, permutations=199).columns == [1]


@pytest.mark.parametrize("reading", [9999, -1e300, 0, np.nan, np.inf, "ERR"])
def test_a_few_broken_readings_are_noticed(reading):
    x, y = normal(0, 1000, 3), normal(1, 400, 3).astype(object)
    y[:8, 1] = reading
    result = mf.mmd_test(x, y, permutations=199)
    assert (result.p_value, result.columns) == (1 / 200, [1])


@pytest.mark.parametrize("method", ["exact", "features"])
@pytest.mark.parametrize(
    ("reading", "share"), [(9999, 0.02), (-1e200, 0.02), (1e9, 0.1), (None, 0.1)]
)
def test_broken_readings_in_both_samples_only_dilute_a_shift(reading, share, method):
    x, y = normal(0, 500, 3), normal(1, 500, 3) + np.array([0, 1, 0])
    clean = mf.mmd(x, y)
    x[: int(500 * share), 1] = y[: int(500 * share), 1] = reading
    assert mf.mmd(x, y, method=method) == pytest.approx((1 - share) ** 2 * clean, rel=0.2)


def customers(seed, count):
    rng = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "load": pd.Series(rng.normal(size=count), dtype="Float64").mask(
                rng.random(count) < 0.1
            ),
            "plan": rng.choice([*"abcdefgh", None], count),
            "name": [f"n{seed}-{k}" for k in range(count)],
        }
    )


def test_a_new_category_is_named_and_unique_names_are_not():
    x, y = customers(0, 1000), customers(1, 300)
    assert p_value(x, y) > 0.05
    y.loc[290:, "plan"] = "solar"
    assert mf.mmd_test(x, y, permutations=199).columns == ["plan"]
    with pytest.raises(mf.InputError, match="0/1 column 'plan_solar'"):
        mf.mmd_test(*(pd.get_dummies(each[["plan"]]) for each in (x, y)))


def test_text_and_missing_cells_are_the_same_in_any_container(tmp_path):
    x, y = customers(0, 200), customers(1, 100)
    y.to_csv(tmp_path / "y.csv", index=False)
    with pd.read_csv(tmp_path / "y.csv", chunksize=7) as chunks:
        forms = chunks, y.astype("category"), y.to_numpy(), y.to_numpy().tolist(), pa.table(y)
        assert [mf.mmd(x, each) for each in forms] == pytest.approx([mf.mmd(x, y)] * len(forms))
    x, y = normal(0, 50, 2), normal(1, 50, 2)
    assert mf.mmd(x, np.ma.masked_greater(y, 1)) == mf.mmd(x, np.where(y > 1, np.nan, y))


def test_a_no_break_space_makes_no_new_category():
    x, y = (np.array([f"New{space}York", "Rome"] * 20) for space in " \xa0")
    assert mf.mmd(x, y) == mf.mmd(x, x)


def test_labels_count_as_0_1_columns():
    x, y = (customers(seed, 90)[["load", "plan"]] for seed in (0, 1))
    fill = pd.concat([x, y]).load.median()

    def coded(frame):
        plans = pd.get_dummies(frame.plan, dummy_na=True)
        return np.column_stack([frame.load.fillna(fill) / 2, frame.load.isna(), plans]).astype(
            float
        )

    expected = by_definition(lambda *both: rbf_kernel(*both, gamma=1 / 2), coded(x), coded(y))
    assert mf.mmd(x, y, kernel=RBF) == pytest.approx(expected)
    with pytest.raises(mf.InputError, match="'load' has text or missing cells"):
        mf.mmd(x, y, kernel="linear")
