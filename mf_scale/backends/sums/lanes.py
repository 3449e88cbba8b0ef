"""A numba value that holds a few SIMD registers of float32 or of float64.

LLVM's loop vectoriser keeps running sums in memory and stops at 256 bits. With explicit vectors the
sums stay in registers, and LLVM lowers the same code to AVX-512, AVX2, SSE or NEON.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils, config
from numba.extending import intrinsic, models, overload, register_model


def _has_avx512() -> bool:
    features = config.CPU_FEATURES
    if features is None:
        features = binding.get_host_cpu_features().flatten()
    return "+avx512dq" in features


_HAS_AVX512 = _has_avx512()
# Four registers per value: enough independent work to hide the latency of a multiply-add.
LANES = 64 if _HAS_AVX512 else 32
DOUBLE_LANES = 8

_INDEX = ir.IntType(32)


class _LanesType(types.Type):
    def __init__(self, dtype: Any, vector: Any) -> None:
        super().__init__(name=f"{dtype}x{vector.count}")
        self.dtype, self.vector = dtype, vector


_lanes = _LanesType(types.float32, ir.VectorType(ir.FloatType(), LANES))
_BY_DTYPE = {
    types.float32: _lanes,
    types.float64: _LanesType(types.float64, ir.VectorType(ir.DoubleType(), DOUBLE_LANES)),
}


@register_model(_LanesType)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: _LanesType) -> None:
        super().__init__(manager, numba_type, numba_type.vector)


def _address(context: Any, builder: Any, array_type: Any, array: Any, index: Any) -> Any:
    data = context.make_array(array_type)(context, builder, array).data
    vector = _BY_DTYPE[array_type.dtype].vector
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


@intrinsic
def load(typing_context: Any, array: Any, index: Any) -> Any:
    """Load a vector from a contiguous array at the flat `index`. Bounds are not checked."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(_address(context, builder, array, *args), align=4)

    return _BY_DTYPE[array.dtype](array, types.intp), emit


@intrinsic
def store(typing_context: Any, array: Any, index: Any, value: Any) -> Any:
    """The reverse of `load`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        builder.store(args[2], _address(context, builder, array, *args[:2]), align=4)
        return context.get_dummy_value()

    return types.none(array, types.intp, _BY_DTYPE[array.dtype]), emit


@intrinsic
def remainder(typing_context: Any, value: Any) -> Any:
    """value - rint(value) in each float32 lane, for finite values."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if _HAS_AVX512:
            return _remainder_avx512(builder, args[0])
        return builder.fsub(args[0], _call(builder, f"llvm.rint.v{LANES}f32", args[0]))

    return _lanes(_lanes), emit


def _remainder_avx512(builder: Any, value: Any) -> Any:
    """Use AVX-512's one-instruction remainder. By itself, LLVM would emit three instructions."""

    def pick(left: Any, right: Any, lanes: range) -> Any:
        return builder.shuffle_vector(left, right, ir.VectorType(_INDEX, len(lanes))(list(lanes)))

    registers = [pick(value, value, range(start, start + 16)) for start in range(0, LANES, 16)]
    nearest, all_lanes, rounding = _INDEX(8), ir.IntType(16)(-1), _INDEX(4)
    name = "llvm.x86.avx512.mask.reduce.ps.512"
    a, b, c, d = (_call(builder, name, x, nearest, x, all_lanes, rounding) for x in registers)
    return pick(pick(a, b, range(32)), pick(c, d, range(32)), range(64))


def _call(builder: Any, name: str, *args: Any) -> Any:
    """An LLVM intrinsic whose result has its first argument's type."""
    signature = ir.FunctionType(args[0].type, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args)


def _define(symbol: Callable[..., Any], instruction: str) -> None:
    """Overload the operator `symbol` for lanes. A scalar operand is broadcast to every lane."""

    @intrinsic
    def apply(typing_context: Any, left: Any, right: Any) -> Any:
        lanes = left if isinstance(left, _LanesType) else right

        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            first = _as_lanes(context, builder, left, args[0], lanes)
            second = _as_lanes(context, builder, right, args[1], lanes)
            # Allows fused multiply-adds and nothing else, so NaN still propagates.
            return getattr(builder, instruction)(first, second, flags=("contract",))

        return lanes(left, right), emit

    @overload(symbol)
    def choose(left, right):  # type: ignore[no-untyped-def]  # numba compares the two signatures.
        has_lanes = isinstance(left, _LanesType) or isinstance(right, _LanesType)
        return (lambda left, right: apply(left, right)) if has_lanes else None


_define(operator.add, "fadd")
_define(operator.sub, "fsub")
_define(operator.mul, "fmul")
