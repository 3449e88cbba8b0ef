"""Means and slopes, with standard errors over the seeds."""

import numpy as np
import pandas as pd


def mean_and_error(values: pd.Series, digits: int = 3) -> str:
    return f"{values.mean():.{digits}f} ± {values.sem():.{digits}f}"


def slopes(
    rows: pd.DataFrame, response: str, *causes: str, log_causes: bool = True
) -> pd.DataFrame:
    """One row per seed: the least-squares slopes of log `response`, on all `causes` at once.

    Results of one seed share their log, so only the spread between seeds is an honest error.
    Slopes that the rows do not determine are NaN.
    """
    fits = {}
    for seed, own in rows[rows[response] > 0].groupby("seed"):
        inputs = own[list(causes)].to_numpy(float)
        design = np.column_stack([np.ones(len(own)), np.log(inputs) if log_causes else inputs])
        solution, _, rank, _ = np.linalg.lstsq(design, np.log(own[response]))
        fits[seed] = solution[1:] if rank > len(causes) else np.full(len(causes), np.nan)
    return pd.DataFrame(list(fits.values()), list(fits), list(causes), dtype=float)


def slope_and_error(rows: pd.DataFrame, response: str, cause: str) -> str:
    """The exponent of a power law."""
    return mean_and_error(slopes(rows, response, cause)[cause], 2)
