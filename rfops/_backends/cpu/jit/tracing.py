"""Numba types for vectors, spans and constants, and the decorators that kernels are written with.

Loops are `jit`: ordinary Numba. Loop bodies are `traced`: they run once, at compile time, on the
classes of `simd`, so their own Python loops unroll and their lists live in registers.
"""

import inspect
import operator
from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils, types
from numba.core.datamodel import default_manager, models, register_default
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import intrinsic, lower_builtin

from rfops._backends.cpu.jit.cpu_features import get_register_bytes
from rfops._backends.cpu.jit.deferred_codegen import DeferredCompiler
from rfops._backends.cpu.jit.simd import F32, F64, I32, I64, Emitter, Span, Vector

OPTIONS = {"error_model": "numpy", "_nrt": False}
_CALLEE_OPTIONS = OPTIONS | {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
_NUMBA_SCALAR_TYPES = {F32: types.float32, F64: types.float64, I32: types.int32, I64: types.int64}


class VectorType(types.Type):
    def __init__(self, dtype: Any, lanes: int) -> None:
        self.dtype, self.lanes = dtype, lanes
        super().__init__(f"{dtype}x{lanes}")


class SpanType(types.Type):
    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__(f"span({dtype})")


class StaticType(types.Type):
    def __init__(self, value: int) -> None:
        self.value = value
        super().__init__(f"static({value})")


@register_default(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: VectorType) -> None:
        super().__init__(
            manager, numba_type, ir.VectorType(manager[numba_type.dtype].get_value_type(), numba_type.lanes)
        )


@register_default(SpanType)
class _SpanModel(models.StructModel):
    def __init__(self, manager: Any, numba_type: SpanType) -> None:
        super().__init__(
            manager, numba_type, [("data", types.CPointer(numba_type.dtype)), ("size", types.int64)]
        )


@register_default(StaticType)
class _StaticModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: StaticType) -> None:
        super().__init__(manager, numba_type, I64)


def jit(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a function that only other kernels call."""
    return numba.njit(pipeline_class=DeferredCompiler, **_CALLEE_OPTIONS)(function)


def jit_inline(function: Callable[..., Any]) -> Callable[..., Any]:
    """As `jit`, for short functions whose tuple arguments cost more to pass than the body costs to run."""
    return numba.njit(pipeline_class=DeferredCompiler, forceinline=True, **_CALLEE_OPTIONS)(function)


def _from_numba(emitter: Emitter, numba_type: Any, raw: Any) -> Any:
    """Convert a Numba value to the argument of a traced function."""
    if isinstance(numba_type, StaticType):
        return numba_type.value
    if isinstance(numba_type, SpanType):
        return Span(emitter, raw)
    if isinstance(numba_type, types.BaseTuple):
        fields = [
            _from_numba(emitter, field, emitter.builder.extract_value(raw, i))
            for i, field in enumerate(numba_type)
        ]
        return numba_type.instance_class(*fields) if isinstance(numba_type, types.BaseNamedTuple) else fields
    return Vector(emitter, raw)


def _to_numba(builder: Any, value: Any) -> tuple[Any, Any]:
    """Return the Numba type and the LLVM value of what a traced function returned."""
    if value is None:
        return types.none, cgutils.voidptr_t(None)
    if isinstance(value, int):
        return types.int64, I64(value)
    if isinstance(value, Vector):
        dtype = _NUMBA_SCALAR_TYPES[value.element]
        return VectorType(dtype, value.lanes) if value.lanes else dtype, value.raw
    if isinstance(value, Span):
        return SpanType(_NUMBA_SCALAR_TYPES[value.element]), cgutils.make_anonymous_struct(
            builder, [value.data, value.size]
        )
    fields = [_to_numba(builder, field) for field in value]
    numba_types, raw_values = [numba_type for numba_type, _ in fields], [raw for _, raw in fields]
    numba_type = types.BaseTuple.from_types(numba_types, type(value) if hasattr(value, "_fields") else None)
    raw = default_manager[numba_type].get_value_type()(ir.Undefined)
    for i, field in enumerate(raw_values):
        raw = builder.insert_value(raw, field, i)
    return numba_type, raw


def _infer_return_type(function: Callable[..., Any], numba_types: Any) -> Any:
    """Trace `function` into a temporary module, and return the Numba type of its result."""
    signature = ir.FunctionType(
        ir.VoidType(), [default_manager[numba_type].get_value_type() for numba_type in numba_types]
    )
    temporary_function = ir.Function(ir.Module(), signature, "draft")
    emitter = Emitter(ir.IRBuilder(temporary_function.append_basic_block()), None)
    return _to_numba(
        emitter.builder,
        function(*(_from_numba(emitter, *x) for x in zip(numba_types, temporary_function.args, strict=True))),
    )[0]


def _make_code_generator(function: Callable[..., Any]) -> Callable[..., Any]:
    def generate_code(context: Any, builder: Any, signature: Any, raw_values: Any) -> Any:
        def check_bounds(index: Any, size: Any) -> None:
            cgutils.do_boundscheck(context, builder, index, size)

        # LLVM does not align the stack for spills, which then straddle cache lines, or in some runs pages.
        builder.function.attributes.alignstack = get_register_bytes()
        builder.function.attributes.add("nounwind")  # llvmlite omits an `alignstack` that stands alone
        emitter = Emitter(builder, check_bounds if context.enable_boundscheck else None)
        return _to_numba(
            builder,
            function(*(_from_numba(emitter, *x) for x in zip(signature.args, raw_values, strict=True))),
        )[1]

    return generate_code


def traced(function: Callable[..., Any]) -> Callable[..., Any]:
    """Make a function of `simd` values callable from `jit` functions, where it is inlined."""

    def infer_signature(_: Any, *numba_types: Any) -> Any:
        return _infer_return_type(function, numba_types)(*numba_types), _make_code_generator(function)

    context = inspect.Parameter("context", inspect.Parameter.POSITIONAL_OR_KEYWORD)
    parameters = inspect.signature(function).parameters.values()
    infer_signature.__signature__ = inspect.Signature([context, *parameters])  # type: ignore[attr-defined]
    infer_signature.__name__ = function.__name__
    return intrinsic(infer_signature)


def _register_span_builtin(
    function: Any, implementation: Callable[..., Any], arity: int, infer_signature: Any
) -> None:
    """Implement the built-in `function` for spans."""

    @infer_global(function)
    class Template(AbstractTemplate):
        def generic(self, numba_types: Any, _: Any) -> Any:
            return infer_signature(numba_types[0]) if isinstance(numba_types[0], SpanType) else None

    lower_builtin(function, SpanType, *[types.Number] * (arity - 1))(_make_code_generator(implementation))


_register_span_builtin(len, lambda span: Vector(span.emitter, span.size), 1, types.int64)
_register_span_builtin(operator.getitem, Span.load, 2, lambda span: span.dtype(span, types.int64))
_register_span_builtin(
    operator.setitem, Span.__setitem__, 3, lambda span: types.none(span, types.int64, span.dtype)
)
