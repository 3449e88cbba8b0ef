"""What the library raises and warns of."""

import sys
import warnings
from functools import cache
from types import FrameType

# The last two wrap what a context manager decorates.
_OWN_FRAMES = ("mf_scale.", "contextlib", "torch.utils._contextlib")


class InputError(ValueError):
    """An argument or a file cannot be used. The message names the cause and the remedy.

    Example:
        >>> mf.Populations([[[1.0], [np.nan]]])
        Traceback (most recent call last):
        mf_scale.errors.InputError: values: population 0, agent 1, column 0 is NaN; fill it in or ...
    """


class EmptyError(InputError):
    """A batch holds nothing, which is allowed for one chunk among others."""


class NewerFileError(InputError):
    """A file is from a later release, and so must not be taken for a damaged one."""


class ConvergenceWarning(UserWarning):
    """A solve or the Bellman iteration ended short of its goal.

    Example:
        >>> import warnings
        >>> X = np.random.default_rng(0).normal(size=(20, 1))
        >>> with warnings.catch_warnings(action="error", category=mf.ConvergenceWarning):
        ...     mf.KernelRidge(solver="cg", tol=1e-30).fit(X, X[:, 0])  # Finer than rounding.
        Traceback (most recent call last):
        mf_scale.errors.ConvergenceWarning: ...
    """


class DataWarning(UserWarning):
    """The log says too little for the policy to be trusted.

    Example:
        >>> import warnings
        >>> with warnings.catch_warnings(action="error", category=mf.DataWarning):
        ...     mf.evaluate(mf.LOGGED, mf.envs.make("herding").sample(15, 20), gamma=0.9)
        Traceback (most recent call last):
        mf_scale.errors.DataWarning: This evaluation cannot be trusted. The log is so short, ...
    """


class FallbackWarning(UserWarning):
    """A fast path was not available, and a slower one gave the answer.

    Example:
        >>> import warnings
        >>> X = np.random.default_rng(0).normal(size=(30, 1))
        >>> with warnings.catch_warnings(action="error", category=mf.FallbackWarning):
        ...     mf.KernelRidge(solver="cg", dtype="float32", tol=1e-9).fit(X, X[:, 0])
        Traceback (most recent call last):
        mf_scale.errors.FallbackWarning: The residual stalled at ... now run in float64.
    """


def warn(message: str, category: type[Warning]) -> None:
    """Warn at the line where the user's code called the library."""
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame and frame.f_globals.get("__name__", "").startswith(_OWN_FRAMES):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)


@cache
def report_fallback(message: str) -> None:
    """Warn once per process, whatever the warning filters say."""
    warn(message, FallbackWarning)
