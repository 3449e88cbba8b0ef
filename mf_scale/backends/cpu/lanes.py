"""A numba value that holds a few SIMD registers of float32 or of float64.

LLVM's loop vectoriser keeps running sums in memory and stops at 256 bits. With explicit vectors the
sums stay in registers, and LLVM lowers the same code to AVX-512, AVX2, SSE or NEON.
"""

import operator
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils, codegen, config
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable


def _has_avx512() -> bool:
    features = config.CPU_FEATURES
    if features is None:
        features = codegen.get_host_cpu_features()  # Less those that NUMBA_ENABLE_AVX turns off.
    return "+avx512dq" in features


_HAS_AVX512 = _has_avx512()
# Four registers per value: enough independent work to hide the latency of a multiply-add.
LANES = 64 if _HAS_AVX512 else 32
HALF_LANES, DOUBLE_LANES = LANES // 2, 8

_INDEX, _TYPE = ir.IntType(32), f"v{LANES}f32"


class _LanesType(types.Type):
    def __init__(self, dtype: Any, vector: Any) -> None:
        super().__init__(name=f"{dtype}x{vector.count}")
        self.dtype, self.vector = dtype, vector


_lanes = _LanesType(types.float32, ir.VectorType(ir.FloatType(), LANES))
_sums = _LanesType(types.float64, ir.VectorType(ir.DoubleType(), LANES))
_halves = _LanesType(types.float64, ir.VectorType(ir.DoubleType(), HALF_LANES))
_BY_DTYPE = {
    types.float32: _lanes,
    types.float64: _LanesType(types.float64, ir.VectorType(ir.DoubleType(), DOUBLE_LANES)),
}


@register_model(_LanesType)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: _LanesType) -> None:
        super().__init__(manager, numba_type, numba_type.vector)


def _address(context: Any, builder: Any, kind: Any, array: Any, index: Any, vector: Any) -> Any:
    data = context.make_array(kind)(context, builder, array).data
    return builder.bitcast(builder.gep(data, [index]), vector.as_pointer())


def _as_lanes(context: Any, builder: Any, value_type: Any, value: Any, lanes: _LanesType) -> Any:
    if value_type == lanes:
        return value
    number = context.cast(builder, value, value_type, lanes.dtype)
    first = builder.insert_element(lanes.vector(None), number, _INDEX(0))
    return builder.shuffle_vector(first, first, ir.VectorType(_INDEX, lanes.vector.count)(None))


@intrinsic
def zeros(typing_context: Any) -> Any:
    """Zero in every float32 lane."""
    return _lanes(), lambda *_: _lanes.vector(None)


def _loading(array: Any, lanes: _LanesType) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = _address(context, builder, array, args[0], args[1], lanes.vector)
        return builder.load(address, align=4)

    return lanes(array, types.intp), emit


@intrinsic
def load(typing_context: Any, array: Any, index: Any) -> Any:
    """Load a vector from a contiguous array at the flat `index`. Bounds are not checked."""
    return _loading(array, _BY_DTYPE[array.dtype])


@intrinsic
def load_wide(typing_context: Any, array: Any, index: Any) -> Any:
    """The same for `LANES` numbers of a float64 array."""
    return _loading(array, _sums)


@intrinsic
def load_half(typing_context: Any, array: Any, index: Any) -> Any:
    """The same for `HALF_LANES` of them, which fill as many registers as `LANES` of float32."""
    return _loading(array, _halves)


@intrinsic
def store(typing_context: Any, array: Any, index: Any, value: Any) -> Any:
    """The reverse of `load`. It rounds to the array's dtype."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector = ir.VectorType(context.get_value_type(array.dtype), value.vector.count)
        address = _address(context, builder, array, args[0], args[1], vector)
        builder.store(builder.fptrunc(args[2], vector), address, align=4)
        return context.get_dummy_value()

    return types.none(array, types.intp, value), emit


@intrinsic
def remainder(typing_context: Any, value: Any) -> Any:
    """value - rint(value) in each float32 lane, for finite values."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if _HAS_AVX512:
            return _remainder_avx512(builder, args[0])
        return builder.fsub(args[0], _call(builder, f"llvm.rint.{_TYPE}", args[0]))

    return _lanes(_lanes), emit


@intrinsic
def widened(typing_context: Any, value: Any) -> Any:
    """Each float32 lane as a float64."""
    return _sums(_lanes), lambda _, builder, __, args: builder.fpext(args[0], _sums.vector)


@intrinsic
def folded(typing_context: Any, value: Any) -> Any:
    """`DOUBLE_LANES` sums that together hold those of all `LANES` float64 lanes."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        (whole,) = args
        first, *rest = (
            _pick(builder, whole, whole, range(start, start + DOUBLE_LANES))
            for start in range(0, LANES, DOUBLE_LANES)
        )
        return reduce(partial(builder.fadd, flags=("contract",)), rest, first)

    return _BY_DTYPE[types.float64](_sums), emit


@intrinsic
def square_root(typing_context: Any, value: Any) -> Any:
    """Of `HALF_LANES` numbers."""
    name = f"llvm.sqrt.v{HALF_LANES}f64"
    return _halves(_halves), lambda _, builder, __, args: _call(builder, name, *args)


@intrinsic
def inverse_root(typing_context: Any, value: Any) -> Any:
    """1 / sqrt(value) to about 2e-7. LLVM may refine an estimate, which is faster than dividing."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        root, flags = (
            _call(builder, f"llvm.sqrt.{_TYPE}", *args),
            ("afn", "arcp", "ninf", "contract"),
        )
        root.fastmath.update(flags)
        return builder.fdiv(_lanes.vector(1.0), root, flags=flags)

    return _lanes(_lanes), emit


@intrinsic
def clamped(typing_context: Any, value: Any, low: Any, high: Any) -> Any:
    """Each lane between two numbers. NaN stays."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        result = args[0]
        for test, number in zip("><", args[1:], strict=True):
            limit = _as_lanes(context, builder, types.float64, number, value)
            result = builder.select(builder.fcmp_ordered(test, limit, result), limit, result)
        return result

    return value(value, types.float64, types.float64), emit


@intrinsic
def power_of_two(typing_context: Any, value: Any) -> Any:
    """2 ** value in each float32 lane, for whole numbers from -126 to 127."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        integers = ir.VectorType(_INDEX, LANES)
        biased = builder.add(builder.fptosi(args[0], integers), integers(127))
        return builder.bitcast(builder.shl(biased, integers(23)), _lanes.vector)

    return _lanes(_lanes), emit


def _remainder_avx512(builder: Any, value: Any) -> Any:
    """Use AVX-512's one-instruction remainder. By itself, LLVM would emit three instructions."""
    registers = [_pick(builder, value, value, range(k, k + 16)) for k in range(0, LANES, 16)]
    nearest, all_lanes, rounding = _INDEX(8), ir.IntType(16)(-1), _INDEX(4)
    name = "llvm.x86.avx512.mask.reduce.ps.512"
    a, b, c, d = (_call(builder, name, x, nearest, x, all_lanes, rounding) for x in registers)
    low, high = _pick(builder, a, b, range(32)), _pick(builder, c, d, range(32))
    return _pick(builder, low, high, range(64))


def _pick(builder: Any, left: Any, right: Any, lanes: range) -> Any:
    return builder.shuffle_vector(left, right, ir.VectorType(_INDEX, len(lanes))(list(lanes)))


def _call(builder: Any, name: str, *args: Any) -> Any:
    """An LLVM intrinsic whose result has its first argument's type."""
    signature = ir.FunctionType(args[0].type, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args)


def _define(symbol: Callable[..., Any], instruction: str) -> None:
    """Overload the operator `symbol` for lanes. A scalar operand is broadcast to every lane."""

    def result(left: Any, right: Any) -> _LanesType | None:
        return next((each for each in (left, right) if isinstance(each, _LanesType)), None)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        typed = zip(signature.args, args, strict=True)
        operands = (_as_lanes(context, builder, *each, signature.return_type) for each in typed)
        # Allows fused multiply-adds and nothing else, so NaN still propagates.
        return getattr(builder, instruction)(*operands, flags=("contract",))

    # `overload` would compile a function for each pair of types, which takes far longer.
    type_callable(symbol)(lambda _: result)
    for pair in (_LanesType, _LanesType), (_LanesType, types.Any), (types.Any, _LanesType):
        lower_builtin(symbol, *pair)(emit)


_define(operator.add, "fadd")
_define(operator.sub, "fsub")
_define(operator.mul, "fmul")
