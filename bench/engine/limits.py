"""How near the kernel solver comes to the machine's limits, in arithmetic and in memory."""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import torch

import mf_scale as mf
from bench.common import apart, best_times, measured, mebibytes, print_table
from bench.engine.regression import rms, smooth
from mf_scale.backends.cpu.compiling import compiled
from mf_scale.backends.cpu.lanes import LANES, load, store
from mf_scale.backends.products.choose import BACKENDS
from mf_scale.kernels.stationary import RBF
from mf_scale.runtime.blocks import spans

_BESIDE_DISTANCES = 20  # An entry's other operations: the exponential, and a product each way.


@compiled("contract")
def _multiply_and_add(numbers, times):
    """Independent chains that stay in registers, so nothing but the arithmetic limits them."""
    a, b, c = load(numbers, 0), load(numbers, LANES), load(numbers, 2 * LANES)
    for _ in range(times):
        a, b, c = a * 0.5 + 1.0, b * 0.5 + 1.0, c * 0.5 + 1.0
    store(numbers, 0, a + b + c)


def share_of_peak(widths=(10, 28, 90), rows=100_000, centres=1000, times=10**7):
    """One thread's product to the rows and back, as in a step of conjugate gradients."""
    threads, table = torch.get_num_threads(), []
    torch.set_num_threads(1)
    for width in widths:
        x = torch.from_numpy(smooth(rows, width, 0)[0]).double() / width**0.5
        product = BACKENDS["numba"](RBF(), x[:centres], torch.float32)
        work = {
            "peak": partial(_multiply_and_add, np.zeros(3 * LANES, np.float32), times),
            "product": partial(product.round_trip, x, x[:centres, :1], x[:, :1]),
        }
        seconds = best_times(work, 10)
        peak, each = 6 * LANES * times / seconds["peak"], seconds["product"] / rows / centres
        share = (2 * width + _BESIDE_DISTANCES) / each / peak
        table.append([width, f"{1e9 * each:.2f}", f"{peak / 1e9:.0f}", f"{share:.0%}"])
    torch.set_num_threads(threads)
    print_table(["Columns", "ns for each entry", "Peak GFLOP/s", "Share of it"], table)


def _fit_files(folder, width):
    x, y = (np.load(Path(folder, name), mmap_mode="r") for name in ("x.npy", "y.npy"))
    model = mf.KernelRidge(centers=1000, memory="2GiB")
    seconds, _ = measured(partial(model.fit, x, y))
    peak, (new, _, clean) = mebibytes("VmHWM"), smooth(10_000, width, 2)
    steps, error = model.summary()["engine"]["cg_steps"], rms(model.predict(new) - clean)
    return f"{seconds:.1f}", steps, f"{peak:.0f}", f"{error:.4f}"


def from_disk(sizes=(10**6, 10**7, 10**8), width=10):
    """The ridge and the kernel are tuned. Each fit has a process of its own."""
    table = []
    for rows in sizes:
        with tempfile.TemporaryDirectory() as folder:
            create = partial(np.lib.format.open_memmap, mode="w+", dtype=np.float32)
            x = create(Path(folder, "x.npy"), shape=(rows, width))
            y = create(Path(folder, "y.npy"), shape=(rows,))
            for span in spans(rows, 10**6):
                x[span], y[span], _ = smooth(span.stop - span.start, width, 3 + span.start)
            del x, y
            table.append([f"{rows:,}", *apart(_fit_files, folder, width)])
    print_table(["Rows", "Seconds", "Steps", "The process's peak MiB", "Error"], table)
