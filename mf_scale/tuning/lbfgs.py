"""SciPy's L-BFGS-B, for a cost that torch computes."""

from collections.abc import Callable
from functools import cache
from threading import Lock

import numpy as np
from scipy.optimize import OptimizeResult, minimize
from threadpoolctl import ThreadpoolController

_ONE_AT_A_TIME = Lock()  # Overlapping limits would restore each other's thread counts.
_thread_pools = cache(ThreadpoolController)


def descend(
    cost: Callable[[np.ndarray], tuple[float, np.ndarray]],
    start: np.ndarray,
    bounds: np.ndarray,
    **options: float,
) -> OptimizeResult:
    """`cost` gives the value and the gradient.

    Each step would wake SciPy's own BLAS threads, which then spin against torch's. So those are
    limited for the length of the call.
    """
    with _ONE_AT_A_TIME, _thread_pools().select(prefix="libscipy_openblas").limit(limits=1):
        return minimize(cost, start, jac=True, method="L-BFGS-B", bounds=bounds, options=options)
