"""Kernel products on tensor cores: distances, the exponential and the product in one kernel.

Tensor cores take float16 or float64. So a float32 product splits each number into two float16
halves, and three products of halves keep 22 of float32's 24 bits at twice the rate of TF32.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.functional import pad

from mf_scale.backends.products.products_torch import back_product, normalised
from mf_scale.backends.setup.triton_setup import launch
from mf_scale.kernels.stationary import Radial
from mf_scale.runtime.shrinking import Blocks

_MOST_COLUMNS = 16
_WHOLE_TILES = 128
_NUMBERS_AT_ONCE = 2**26
_LARGEST_HALF = 2.0**14  # Rows are scaled up to this, so that their low halves do not underflow.
# The sum over y is shared among programs, so that a few rows fill the GPU. Many rows gain too,
# as neighbouring programs then read the same tile of x from the cache.
_ENOUGH_PROGRAMS, _FEWEST_SHARES = 2048, 8


@triton.jit
def _profile(stretched: tl.tensor, NAME: tl.constexpr) -> tl.tensor:
    """`Radial.profile` for the kernel called `NAME`. Triton cannot call its Python method."""
    if NAME == "rbf":
        return tl.exp(tl.minimum(stretched, 0, tl.PropagateNan.ALL))
    distance = tl.sqrt(tl.maximum(stretched, 0, tl.PropagateNan.ALL))
    decay = tl.exp(-distance)
    if NAME == "matern32":
        decay += decay * distance
    elif NAME == "matern52":
        decay += decay * (distance + stretched * tl.full([], 1 / 3, stretched.dtype))
    return decay


@triton.jit(do_not_specialize=["rows", "count", "shares"])
def multiply(
    x: tl.tensor,
    x_scales: tl.tensor,
    x_norms: tl.tensor,
    y: tl.tensor,
    y_scales: tl.tensor,
    y_norms: tl.tensor,
    vectors: tl.tensor,
    out: tl.tensor,
    entries: tl.tensor,
    rows: tl.int64,
    count: tl.int64,
    shares: tl.int64,
    NAME: tl.constexpr,
    DEPTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """One program takes `HEIGHT` rows of x, and every `shares`-th tile of y.

    All are padded to whole tiles. `vectors` is (COLUMNS, count) and `out` (shares, COLUMNS, rows).
    The kernel matrix is also written to `entries`, unless that is None.
    """
    program = tl.program_id(0).to(tl.int64)
    share, own = program % shares, program // shares * HEIGHT + tl.arange(0, HEIGHT)
    steps, start = tl.arange(0, STEP), share * WIDTH
    dtype: tl.constexpr = x_norms.dtype.element_ty
    while start < count:
        others = start + tl.arange(0, WIDTH)
        left = x + own[:, None] * DEPTH + steps[None, :]
        right = y + others[None, :] * DEPTH + steps[:, None]
        inner = tl.zeros([HEIGHT, WIDTH], dtype)
        for depth in range(0, DEPTH, STEP):
            inner = tl.dot(tl.load(left + depth), tl.load(right + depth), inner, out_dtype=dtype)
        inner *= tl.load(x_scales + own)[:, None] * tl.load(y_scales + others)[None, :]
        norms = tl.load(x_norms + own)[:, None] + tl.load(y_norms + others)[None, :]
        kernel = _profile(inner + norms, NAME)
        if entries is not None:
            tl.store(entries + own[:, None] * count + others[None, :], kernel.to(tl.float64))
        for column in range(COLUMNS):
            sums = tl.sum(kernel * tl.load(vectors + column * count + others)[None, :], 1)
            totals = out + (share * COLUMNS + column) * rows + own
            tl.store(totals, tl.load(totals) + sums.to(tl.float64))
        start += shares * WIDTH


def constants(name: str, width: int, columns: int, dtype: torch.dtype) -> dict[str, Any]:
    """`multiply`'s compile-time arguments."""
    padded = _padded_width(width)
    if dtype == torch.float32:
        depth, tile = 3 * padded, {"HEIGHT": 128, "WIDTH": 128, "STEP": min(padded, 64)}
    else:
        depth, tile = padded, {"HEIGHT": 64, "WIDTH": 64, "STEP": 16}
    return {"NAME": name, "DEPTH": depth, "COLUMNS": columns, "num_warps": 8, **tile}


class _Operand(NamedTuple):
    """Points in the form that `multiply` takes.

    For two operands, the inner product of their `numbers`, times both `scales`, plus both `norms`,
    is the squared distance times the kernel's `stretch`.
    """

    numbers: Tensor
    scales: Tensor
    norms: Tensor


class TritonProduct:
    """A `Product` and a `RoundTrip`."""

    def __init__(self, kernel: Radial, y: Tensor, dtype: torch.dtype) -> None:
        self._kernel, self._blocks = kernel, Blocks(max(_NUMBERS_AT_ONCE // y.shape[1], 1))
        self._dtype, self._centre = torch.float64 if kernel.needs_float64 else dtype, y.mean(0)
        self._y = self._operand(y, is_left=False)
        self._kept_rows = Blocks(max(_NUMBERS_AT_ONCE // max(y.shape), 1))

    def __call__(self, x: Tensor, vectors: Tensor) -> Tensor:
        scaled, sizes = self._scaled(vectors)
        blocks = self._blocks.map(lambda rows: self._values(x[rows], scaled), len(x))
        return torch.cat([block for _, block in blocks]) * sizes

    def round_trip(self, x: Tensor, vectors: Tensor, factors: Tensor) -> Tensor:
        """A strip of entries is too large for a program's own memory, so they are kept in the GPU's."""
        count, columns = vectors.shape
        scaled, sizes = self._scaled(vectors if columns else vectors.new_zeros(count, 1))

        def there_and_back(rows: slice) -> Tensor:
            height = rows.stop - rows.start
            entries = x.new_empty(height + -height % _WHOLE_TILES, len(self._y.norms))
            values = (self._values(x[rows], scaled, entries) * sizes)[:, :columns]
            return back_product(entries[:height, :count], values, factors[rows])

        parts = (part for _, part in self._kept_rows.map(there_and_back, len(x)))
        return sum(parts, factors.new_zeros(count, factors.shape[1]))

    def _scaled(self, vectors: Tensor) -> tuple[Tensor, Tensor]:
        """The vectors as padded rows, and the sizes that they were divided by."""
        scaled, sizes = normalised(vectors, self._dtype)
        return pad(scaled.T, (0, len(self._y.norms) - len(vectors))), sizes

    def _values(self, x: Tensor, scaled: Tensor, entries: Tensor | None = None) -> Tensor:
        left, groups = self._operand(x, is_left=True), scaled.split(_MOST_COLUMNS)
        sums = torch.cat([self._multiply(left, each.contiguous(), entries) for each in groups])
        return sums.T[: len(x)]

    def _multiply(self, x: _Operand, vectors: Tensor, entries: Tensor | None) -> Tensor:
        rows, (columns, count) = len(x.norms), vectors.shape
        fixed = constants(self._kernel.name, len(self._centre), columns, self._dtype)
        strips = rows // fixed["HEIGHT"]
        shares = min(max(_ENOUGH_PROGRAMS // strips, _FEWEST_SHARES), count // fixed["WIDTH"])
        out = vectors.new_zeros(shares, columns, rows, dtype=torch.float64)
        tables = *x, *self._y, vectors, out, entries
        launch(multiply, strips * shares, *tables, rows, count, shares, **fixed)
        return out.sum(0)

    def _operand(self, points: Tensor, is_left: bool) -> _Operand:
        count, width = points.shape
        filler = 0, _padded_width(width) - width, 0, -count % _WHOLE_TILES
        numbers = pad(points - self._centre, filler).contiguous()
        norms = self._kernel.stretch * torch.linalg.vecdot(numbers, numbers)
        scales = torch.ones_like(norms)
        if self._dtype == torch.float32:
            scales = (numbers.abs().amax(1) / _LARGEST_HALF).float().clamp_min(1e-30).double()
            high = numbers.div_(scales[:, None]).half()
            low = numbers.sub_(high).half()
            # The small products go first, as tensor cores truncate at each addition.
            numbers = torch.cat([high, low, high] if is_left else [low, high, high], dim=1)
        if is_left:
            scales *= -2 * self._kernel.stretch
        return _Operand(numbers, scales.to(self._dtype), norms.to(self._dtype))


def _padded_width(width: int) -> int:
    return max(triton.next_power_of_2(width), 16) if width < 64 else -(-width // 64) * 64
