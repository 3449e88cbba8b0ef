"""The policies that can be evaluated, besides models and functions."""

from enum import Enum
from typing import Any

import numpy as np

from mf_scale.data.arrays import as_numbers, to_numpy
from mf_scale.data.labels import Constant
from mf_scale.errors import InputError
from mf_scale.estimators.mffqi import MFFQI
from mf_scale.fqi.decisions import Decisions


class _Logged(Enum):
    LOGGED = "the logging policy"

    def __repr__(self) -> str:
        return "mf.LOGGED"


LOGGED = _Logged.LOGGED


def unwrapped(policy: Any) -> Any:
    """`model.predict` stands for the model, which can tell whether it has seen a log."""
    return policy.__self__ if getattr(policy, "__func__", None) is MFFQI.predict else policy


def name_of(policy: Any, argument: str = "policy") -> str:
    """It also refuses what is no policy."""
    if isinstance(policy, MFFQI):
        policy._require_fitted()
        return "the learned policy"
    if isinstance(policy, Constant):
        return f"always {getattr(policy.label, 'item', lambda: policy.label)()!r}"
    if policy is LOGGED:
        return LOGGED.value
    if isinstance(policy, type):
        raise InputError(
            f"{argument} is the class {policy.__name__} itself; give an instance, such as "
            "mf.Constant(label) or mf.MFFQI(gamma).fit(data)."
        )
    if callable(policy):
        return "the given function"
    raise InputError(
        f"{argument} is a {type(policy).__name__}; give a fitted MFFQI, mf.Constant(label), "
        "mf.LOGGED or a function of populations."
    )


def as_probabilities(answer: Any, count: int, labels: np.ndarray) -> np.ndarray:
    """(count, A), from a function's probabilities, labels or `Decisions`."""
    try:
        answer = to_numpy(answer.action if isinstance(answer, Decisions) else answer)
    except ValueError:
        raise InputError(
            "the policy gave rows of different lengths; give a label for each population, or a "
            f"probability for each of {labels.tolist()}."
        ) from None
    if answer.shape == (count,):
        chosen = answer.astype(object)[:, None] == labels.astype(object)
        if not (is_known := chosen.any(axis=1)).all():
            raise InputError(
                f"the policy chose {answer.tolist()[is_known.argmin()]!r}; give one of {labels.tolist()}."
            )
        return chosen.astype(np.float64)
    if answer.shape != (count, len(labels)):
        raise InputError(
            f"the policy gave shape {answer.shape} for {count:,} populations; give a label for each, "
            f"or a probability for each of {labels.tolist()}."
        )
    table = to_numpy(as_numbers("the policy's answer", answer)).astype(np.float64)
    if not (is_valid := (table >= 0).all(axis=1) & (np.abs(table.sum(axis=1) - 1) < 1e-3)).all():
        raise InputError(
            f"the policy gave {table[is_valid.argmin()].tolist()}; give probabilities that add up to 1."
        )
    return table / table.sum(axis=1, keepdims=True)
