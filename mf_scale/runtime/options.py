"""Checks for scalar options. Each returns the value as a plain Python type."""

import math
from collections.abc import Collection
from numbers import Integral, Real

import numpy as np

from mf_scale.errors import InputError

_LONGEST_HORIZON = 1000


def is_word(value: object, word: str) -> bool:
    """Unlike `==`, this is safe for an option that may be an array."""
    return isinstance(value, str) and value == word


def is_auto(value: object) -> bool:
    return is_word(value, "auto")


def one_of(name: str, value: object, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise InputError(f"{name} is {value!r}; choose one of {', '.join(map(repr, choices))}.")
    return str(value)


def whole_number(name: str, value: object, least: int = 1, most: float = math.inf) -> int:
    if (
        isinstance(value, bool)
        or not isinstance(value, Integral)
        or not least <= int(value) <= most
    ):
        span = f"of at least {least}" if most == math.inf else f"from {least} to {most:,}"
        raise InputError(f"{name} is {value!r}; give a whole number {span}.")
    return int(value)


def positive_number(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) < math.inf:
        raise InputError(f"{name} is {value!r}; give a finite number above zero.")
    return float(value)


def checked_flag(name: str, value: object) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise InputError(f"{name} is {value!r}; give True or False.")
    return bool(value)


def checked_seed(seed: object) -> int:
    return whole_number("seed", seed, least=0, most=2**63 - 1)


def checked_horizon(horizon: object) -> int | None:
    return None if horizon is None else whole_number("horizon", horizon, most=_LONGEST_HORIZON)


def checked_gamma(gamma: object, horizon: int | None = None) -> float:
    is_number = isinstance(gamma, Real) and not isinstance(gamma, bool)
    if not is_number or not (0 <= float(gamma) < 1 or (horizon and gamma == 1)):  # type: ignore[arg-type]
        raise InputError(
            f"gamma is {gamma!r}; give a discount in [0, 1), such as 0.95, or 1 with a horizon."
        )
    return float(gamma)  # type: ignore[arg-type]
