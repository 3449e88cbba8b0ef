"""What the library raises and warns of."""

import sys
import warnings
from functools import cache
from types import FrameType

_OWN_FRAMES = ("mf_scale.", "contextlib")  # The latter wraps what a context manager decorates.


class InputError(ValueError):
    """An argument or a file cannot be used. The message names the cause and the remedy."""


class EmptyError(InputError):
    """A batch holds nothing, which is allowed for one chunk among others."""


class NewerFileError(InputError):
    """A file is from a later release, and so must not be taken for a damaged one."""


class ConvergenceWarning(UserWarning):
    """A solve or the Bellman iteration ended short of its goal."""


class DataWarning(UserWarning):
    """The log says too little for the policy to be trusted."""


class FallbackWarning(UserWarning):
    """A fast path was not available, and a slower one gave the answer."""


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
