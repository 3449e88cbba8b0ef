"""Compiling a loop with numba."""

from collections.abc import Callable
from typing import Any

import numba

from mf_scale.errors import report_fallback

inlined = numba.njit(fastmath={"contract"}, forceinline=True, no_cpython_wrapper=True, _nrt=False)


def compiled(*fastmath: str) -> Callable[[Callable[..., Any]], Any]:
    """numba's `njit`, for loops that allocate nothing and so can do without reference counting."""
    options = {"nogil": True, "fastmath": set(fastmath), "_nrt": False, "no_cfunc_wrapper": True}

    def decorate(function: Callable[..., Any]) -> Any:
        try:
            return numba.njit(function, cache=True, error_model="numpy", **options)
        except RuntimeError:
            report_fallback(
                "No folder for numba's cache is writable, so each process compiles its "
                "loops anew. Set NUMBA_CACHE_DIR to keep them."
            )
            return numba.njit(function, error_model="numpy", **options)

    return decorate
