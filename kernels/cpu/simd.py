"""Vectors and pointers for Numba kernels.

A kernel works on raw pointers, which compile much faster than Numba's arrays, and on explicit vectors, so that its
speed does not depend on LLVM's auto-vectorizer. A *tile* is a pointer to rows of `TILE_STRIDE` floats:

    pointer + count         the pointer `count` elements further
    pointer[index]          one element
    tile[row, column]       the vector of `LANE_COUNT` floats that starts there
    +, -, *, /              lane by lane, between vectors and numbers
"""

import itertools
import operator
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from shardgraph.kernels.cpu.abi import LANE_COUNT, TILE_STRIDE

# For annotations only: Numba infers the types.
type Pointer = Any
type Vector = Any

jit = numba.njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True, _nrt=False)

FLOAT_POINTER = types.CPointer(types.float32)
VECTOR_IR = ir.VectorType(ir.FloatType(), LANE_COUNT)
INT32_IR, INT64_IR = ir.IntType(32), ir.IntType(64)
# The minimax fit of sigmoid(x) - 1/2 by x P(x²) / Q(x²) on [-16, 16], highest degree first.
_SIGMOID_NUMERATOR = (1.47087047e-11, 8.50514681e-08, 5.56898740e-05, 8.39886721e-03, 2.49999985e-01)
_SIGMOID_DENOMINATOR = (3.30219629e-09, 5.31120713e-06, 1.63349998e-03, 1.16928771e-01, 1.0)
_SIGMOID_LIMIT = 16.0


class _VectorType(types.Type):
    def __init__(self) -> None:
        super().__init__("vector")


VECTOR = _VectorType()


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, VECTOR_IR)


def define_builtin(key: Any, *argument_types: Any, result: Any = None) -> Callable[..., Any]:
    """Makes the decorated `emit(builder, *values)` the inline implementation of `key` for these Numba types.

    Integers reach it as int64, and other numbers as vectors. `result` is by default the first argument's type.
    """

    def register(emit: Callable[..., Any]) -> Callable[..., Any]:
        def infer_result(*actual_types: Any) -> Any:
            return (result or actual_types[0]) if all(map(isinstance, actual_types, argument_types)) else None

        typers = [
            lambda a: infer_result(a),
            lambda a, b: infer_result(a, b),
            lambda a, b, c: infer_result(a, b, c),
        ]
        type_callable(key)(lambda _: typers[len(argument_types) - 1])

        @lower_builtin(key, *argument_types)
        def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            converted = []
            for value, actual, expected in zip(values, signature.args, argument_types, strict=True):
                if expected is types.Integer:
                    value = context.cast(builder, value, actual, types.int64)
                elif expected is types.Number:
                    value = emit_broadcast(builder, context.cast(builder, value, actual, types.float32))
                converted.append(value)
            emitted = emit(builder, *converted)
            return context.get_dummy_value() if result is types.void else emitted

        return emit

    return register


def emit_broadcast(builder: Any, scalar: Any) -> Any:
    vector = builder.insert_element(VECTOR_IR(ir.Undefined), scalar, INT32_IR(0))
    return builder.shuffle_vector(vector, vector, ir.VectorType(INT32_IR, LANE_COUNT)(None))


def emit_load(builder: Any, pointer: Any, offset: Any, vector_type: Any = VECTOR_IR) -> Any:
    return builder.load(builder.bitcast(builder.gep(pointer, [offset]), vector_type.as_pointer()), align=4)


def emit_store(builder: Any, pointer: Any, offset: Any, vector: Any) -> None:
    builder.store(vector, builder.bitcast(builder.gep(pointer, [offset]), vector.type.as_pointer()), align=4)


def emit_intrinsic(builder: Any, name: str, *vectors: Any) -> Any:
    function_type = ir.FunctionType(VECTOR_IR, [VECTOR_IR] * len(vectors))
    function = cgutils.get_or_insert_function(builder.module, function_type, f"llvm.{name}.v{LANE_COUNT}f32")
    return builder.call(function, vectors)


def _emit_tile_offset(builder: Any, index: Any) -> Any:
    row, column = cgutils.unpack_tuple(builder, index)
    return builder.add(builder.mul(row, INT64_IR(TILE_STRIDE)), column)


define_builtin(operator.add, types.CPointer, types.Integer)(
    lambda builder, pointer, count: builder.gep(pointer, [count])
)
define_builtin(operator.getitem, types.CPointer, types.BaseTuple, result=VECTOR)(
    lambda builder, tile, index: emit_load(builder, tile, _emit_tile_offset(builder, index))
)
define_builtin(operator.setitem, types.CPointer, types.BaseTuple, _VectorType, result=types.void)(
    lambda builder, tile, index, vector: emit_store(builder, tile, _emit_tile_offset(builder, index), vector)
)
for _name, _operand_types in itertools.product(
    ("add", "sub", "mul", "truediv"),
    ((_VectorType, _VectorType), (_VectorType, types.Number), (types.Number, _VectorType)),
):
    for _key in (getattr(operator, _name), getattr(operator, f"i{_name}")):
        define_builtin(_key, *_operand_types, result=VECTOR)(
            lambda builder, x, y, opcode=f"f{_name[-3:]}": getattr(builder, opcode)(x, y, flags=("contract",))
        )


def broadcast(value: float) -> Vector:
    """Returns a vector with `value` in every lane."""
    raise NotImplementedError("only in a kernel")


def sqrt(x: Vector) -> Vector:
    raise NotImplementedError("only in a kernel")


def sigmoid(x: Vector) -> Vector:
    """Returns the logistic function of `x`, with an absolute error under 2e-7."""
    raise NotImplementedError("only in a kernel")


define_builtin(broadcast, types.Number, result=VECTOR)(lambda builder, vector: vector)
define_builtin(sqrt, _VectorType)(lambda builder, x: emit_intrinsic(builder, "sqrt", x))


@define_builtin(sigmoid, _VectorType)
def _emit_sigmoid(builder: Any, x: Any) -> Any:
    def make_constant(value: float) -> Any:
        return VECTOR_IR([float(np.float32(value))] * LANE_COUNT)

    def emit_polynomial(coefficients: tuple[float, ...]) -> Any:
        result = make_constant(coefficients[0])
        for coefficient in coefficients[1:]:
            result = emit_intrinsic(builder, "fmuladd", result, square, make_constant(coefficient))
        return result

    for comparison, limit in ((">", make_constant(_SIGMOID_LIMIT)), ("<", make_constant(-_SIGMOID_LIMIT))):
        x = builder.select(builder.fcmp_ordered(comparison, x, limit), limit, x)  # NaN stays NaN.
    square = builder.fmul(x, x)
    ratio = builder.fdiv(emit_polynomial(_SIGMOID_NUMERATOR), emit_polynomial(_SIGMOID_DENOMINATOR))
    return emit_intrinsic(builder, "fmuladd", x, ratio, make_constant(0.5))


@intrinsic
def cast_pointer(typing_context: Any, address: Any, element_type: Any) -> Any:
    """Returns `address`, an integer or a pointer, as a pointer to `element_type`, such as `np.int32`."""
    pointer_type = types.CPointer(element_type.instance_type)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        convert = builder.inttoptr if isinstance(address, types.Integer) else builder.bitcast
        return convert(values[0], context.get_value_type(pointer_type))

    return pointer_type(address, element_type), emit


@intrinsic(prefer_literal=True)
def load_tuple(typing_context: Any, pointer: Any, count: Any) -> Any:
    """Returns the first `count` elements at `pointer`, with integers as int64. `count` must be a literal."""
    element_type = types.int64 if isinstance(pointer.dtype, types.Integer) else pointer.dtype
    tuple_type = types.UniTuple(element_type, count.literal_value)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        elements = (builder.load(builder.gep(values[0], [INT64_IR(index)])) for index in range(count.literal_value))
        return context.make_tuple(
            builder, tuple_type, [context.cast(builder, x, pointer.dtype, element_type) for x in elements]
        )

    return tuple_type(pointer, count), emit
