"""Explicit vectors that build LLVM instructions, which LLVM lowers to the host's instruction set.

These classes exist only while a `traced` function compiles. A vector may be wider than a register.
"""

import copy
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

from llvmlite import ir
from numba.core import cgutils

from rfops._backends.cpu.jit.cpu_features import get_register_bytes

F32, F64, I32, I64 = ir.FloatType(), ir.DoubleType(), ir.IntType(32), ir.IntType(64)
Operand: TypeAlias = "Vector | float"
Index: TypeAlias = Any  # a Python int, or an int64 known at run time


class Emitter(NamedTuple):
    builder: Any
    check_bounds: Any  # called with an index and a length, or None


def _make_type(element: Any, lanes: int) -> Any:
    return ir.VectorType(element, lanes) if lanes else element


def _mangle_type(llvm_type: Any) -> str:
    return (
        f"v{llvm_type.count}{llvm_type.element.intrinsic_name}"
        if hasattr(llvm_type, "count")
        else llvm_type.intrinsic_name
    )


class Vector:
    """A vector of numbers, or with `lanes == 0` a scalar, which broadcasts."""

    def __init__(self, emitter: Emitter, raw: Any) -> None:
        self.emitter, self.builder, self.raw = emitter, emitter.builder, raw
        self.lanes: int = getattr(raw.type, "count", 0)
        self.element = raw.type.element if self.lanes else raw.type
        self.is_float = self.element in (F32, F64)

    def _wrap(self, raw: Any) -> "Vector":
        return Vector(self.emitter, raw)

    def _broadcast(self, *others: Operand) -> list[Any]:
        """Return the LLVM values of self and `others`, with one type and lane count."""
        values = [x if isinstance(x, Vector) else self.make_constant(x) for x in (self, *others)]
        lanes = max(value.lanes for value in values)
        return [(value if value.lanes == lanes else value.splat(lanes)).raw for value in values]

    def make_constant(self, value: float) -> "Vector":
        return self._wrap(self.element(float(value) if self.is_float else int(value)))

    def splat(self, lanes: int) -> "Vector":
        scalar_vector = self.builder.insert_element(
            ir.VectorType(self.element, 1)(ir.Undefined), self.raw, I32(0)
        )
        return self._wrap(scalar_vector).shuffle([0] * lanes)

    def _emit_binary_op(self, name: str, other: Operand, reflected: bool = False) -> "Vector":
        operands = self._broadcast(other)[:: -1 if reflected else 1]
        if self.is_float:
            return self._wrap(getattr(self.builder, "f" + name)(*operands, flags=("contract",)))
        return self._wrap(getattr(self.builder, name)(*operands))

    def __add__(self, other: Operand) -> "Vector":
        return self._emit_binary_op("add", other)

    def __sub__(self, other: Operand) -> "Vector":
        return self._emit_binary_op("sub", other)

    def __rsub__(self, other: Operand) -> "Vector":
        return self._emit_binary_op("sub", other, reflected=True)

    def __mul__(self, other: Operand) -> "Vector":
        return self._emit_binary_op("mul", other)

    def __truediv__(self, other: Operand) -> "Vector":
        return self._emit_binary_op("div", other)

    def __rtruediv__(self, other: Operand) -> "Vector":
        return self._emit_binary_op("div", other, reflected=True)

    def __and__(self, mask: int) -> "Vector":
        return self._emit_binary_op("and_", mask)

    def __or__(self, other: Operand) -> "Vector":
        return self._emit_binary_op("or_", other)

    def __lshift__(self, bits: int) -> "Vector":
        return self._emit_binary_op("shl", bits)

    def __rshift__(self, bits: int) -> "Vector":
        return self._emit_binary_op("ashr", bits)

    def __neg__(self) -> "Vector":
        return self._wrap(self.builder.fneg(self.raw, flags=("contract",)))

    __radd__, __rmul__ = __add__, __mul__

    def __lt__(self, other: Operand) -> "Vector":
        compare = self.builder.fcmp_ordered if self.is_float else self.builder.icmp_signed
        return self._wrap(compare("<", *self._broadcast(other)))

    def __gt__(self, other: Operand) -> "Vector":
        compare = self.builder.fcmp_ordered if self.is_float else self.builder.icmp_signed
        return self._wrap(compare(">", *self._broadcast(other)))

    def where(self, condition: "Vector", otherwise: Operand) -> "Vector":
        return self._wrap(self.builder.select(condition.raw, *self._broadcast(otherwise)))

    def minimum(self, other: Operand) -> "Vector":
        """Return `other` where either is NaN, as one x86 instruction does."""
        return self.where(self < other, other)

    def maximum(self, other: Operand) -> "Vector":
        return self.where(self > other, other)

    def __abs__(self) -> "Vector":
        return self.call_intrinsic("fabs")

    def sqrt(self) -> "Vector":
        return self.call_intrinsic("sqrt")

    def make_lane_indices(self) -> "Vector":
        return self._wrap(self.raw.type(list(range(self.lanes))))

    def list_lanes(self) -> list["Vector"]:
        return [self._wrap(self.builder.extract_element(self.raw, I32(lane))) for lane in range(self.lanes)]

    def call_intrinsic(self, name: str, *others: Operand) -> "Vector":
        """Apply an element-wise LLVM intrinsic such as sqrt, rint, fmuladd or smin."""
        operands = self._broadcast(*others)
        llvm_type = operands[0].type
        return self._wrap(
            _call_function(self.builder, f"llvm.{name}.{_mangle_type(llvm_type)}", llvm_type, operands)
        )

    def fence(self) -> "Vector":
        """Keep LLVM from merging the shuffles before and after this point into slower ones."""
        return self.call_intrinsic("arithmetic.fence")

    def to(self, element: Any) -> "Vector":
        if element == self.element:
            return self
        if self.is_float:
            name = {F32: "fptrunc", F64: "fpext"}.get(element, "fptosi")
        else:
            name = {I32: "trunc", I64: "sext"}.get(element, "sitofp")
        return self._wrap(getattr(self.builder, name)(self.raw, _make_type(element, self.lanes)))

    def reinterpret(self, element: Any) -> "Vector":
        return self._wrap(self.builder.bitcast(self.raw, _make_type(element, self.lanes)))

    def split_words(self) -> "Vector":
        """Return the low and the high 32-bit word of each 64-bit lane, interleaved."""
        return self._wrap(self.builder.bitcast(self.raw, _make_type(I32, 2 * self.lanes)))

    def shuffle(self, lane_indices: Iterable[int], other: "Vector | None" = None) -> "Vector":
        """Select lanes from the concatenation of self and `other`."""
        mask = list(lane_indices)
        second_operand = self if other is None else other
        return self._wrap(
            self.builder.shuffle_vector(self.raw, second_operand.raw, ir.VectorType(I32, len(mask))(mask))
        )

    def __getitem__(self, lanes: slice) -> "Vector":
        return self.shuffle(range(self.lanes)[lanes])

    def split(self, chunk_count: int) -> list["Vector"]:
        chunk_size = self.lanes // chunk_count
        return [self[start : start + chunk_size] for start in range(0, self.lanes, chunk_size)]

    def reduce(self, combine: Any) -> "Vector":
        """Reduce a power-of-two count of lanes to a scalar."""
        if self.lanes == 1:
            return self._wrap(self.builder.extract_element(self.raw, I32(0)))
        return combine(*self.split(2)).reduce(combine)

    def sum(self) -> "Vector":
        return self.reduce(Vector.__add__)


def _call_function(builder: Any, name: str, return_type: Any, operands: list[Any]) -> Any:
    signature = ir.FunctionType(return_type, [operand.type for operand in operands])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), operands)


def select(condition: Vector, a: Operand, b: Vector) -> Vector:
    """As `Vector.where`, for operands that may both be scalars."""
    value = a if isinstance(a, Vector) else b.make_constant(a)
    return (value if value.lanes else value.splat(condition.lanes)).where(condition, b)


def concatenate(vectors: Sequence[Vector]) -> Vector:
    """Concatenate a power-of-two count of equal vectors."""
    if len(vectors) == 1:
        return vectors[0]
    left, right = concatenate(vectors[: len(vectors) // 2]), concatenate(vectors[len(vectors) // 2 :])
    return left.shuffle(range(2 * left.lanes), right)


def interleave(a: Vector, b: Vector) -> Vector:
    return a.shuffle((i // 2 + a.lanes * (i % 2) for i in range(2 * a.lanes)), b)


def deinterleave(interleaved: Vector) -> tuple[Vector, Vector]:
    """Return the even and the odd lanes: the real and the imaginary parts of complex numbers."""
    return interleaved[0::2], interleaved[1::2]


def sum_vectors(terms: Iterable[Vector]) -> Vector:
    first, *rest = terms
    return sum(rest, first)


def _swap_bits(vectors: list[Vector], index_bit: int, lane_bit: int) -> list[Vector]:
    """Exchange one bit of the list index with one bit of the lane index."""
    lanes, swapped = vectors[0].lanes, []
    for i in range(len(vectors)):
        low, high = vectors[i & ~index_bit], vectors[i | index_bit]
        selected_bit = lane_bit if i & index_bit else 0
        swapped.append(
            low.shuffle(
                ((j & ~lane_bit | selected_bit) + lanes * bool(j & lane_bit) for j in range(lanes)), high
            )
        )
    return swapped


def transpose(vectors: Sequence[Vector], unit_size: int = 1) -> list[Vector]:
    """Transpose each n x n block of n vectors, whose entries are `unit_size` consecutive lanes."""
    result = list(vectors)
    for bit in range(len(result).bit_length() - 1):
        result = _swap_bits(result, 1 << bit, unit_size << bit)
    return result


def sum_lanes(vectors: Sequence[Vector]) -> list[Vector]:
    """Sum each vector's lanes; the sums fill the result's lanes in order, and zeros pad it."""
    lanes, zero = vectors[0].lanes, vectors[0].make_constant(0).splat(vectors[0].lanes)
    partial_sums = [*vectors, *[zero] * (-len(vectors) % lanes)]
    for bit in range(lanes.bit_length() - 1):
        pairs = zip(partial_sums[::2], partial_sums[1::2], strict=True)
        partial_sums = [zero if a is zero else sum_vectors(_swap_bits([a, b], 1, 1 << bit)) for a, b in pairs]
    return partial_sums


def _to_int64(index: Index) -> Any:
    return index.to(I64).raw if isinstance(index, Vector) else I64(index)


class Span:
    """A pointer with a length. Every access is checked when Numba's bounds checks are on."""

    def __init__(self, emitter: Emitter, raw: Any) -> None:
        self.emitter, self.builder = emitter, emitter.builder
        self.data, self.size = (self.builder.extract_value(raw, field) for field in (0, 1))
        self.element = self.data.type.pointee
        self.element_bytes = 4 if self.element in (F32, I32) else 8
        self.lane_count = get_register_bytes() // self.element_bytes  # elements in one register

    def get_pointer(self, index: Index, count: Index, llvm_type: Any) -> Any:
        """Return a pointer to `llvm_type` at `index`, for an access of `count` elements."""
        start, length = _to_int64(index), _to_int64(count)
        if self.emitter.check_bounds:
            limit = self.builder.add(self.size, I64(1))
            for bound in (start, length, self.builder.add(start, length)):
                self.emitter.check_bounds(bound, limit)
        return self.builder.bitcast(self.builder.gep(self.data, [start]), llvm_type.as_pointer())

    def load(self, index: Index, lanes: int = 0) -> Vector:
        pointer = self.get_pointer(index, max(lanes, 1), _make_type(self.element, lanes))
        return Vector(self.emitter, self.builder.load(pointer, align=self.element_bytes))

    __getitem__ = load

    def __setitem__(self, index: Index, value: Vector) -> None:
        pointer = self.get_pointer(index, max(value.lanes, 1), value.raw.type)
        self.builder.store(value.raw, pointer, align=self.element_bytes)

    def get_subspan(self, start: Index, count: Index) -> "Span":
        """Return self[start : start + count]."""
        subspan = copy.copy(self)
        subspan.data, subspan.size = self.get_pointer(start, count, self.element), _to_int64(count)
        return subspan

    def fill_zeros(self, start: Index, count: Index) -> None:
        cgutils.memset(
            self.builder,
            self.get_pointer(start, count, self.element),
            _to_int64(count * self.element_bytes),
            0,
        )

    def load_indices(self, index: Index, count: int) -> list[Vector]:
        """Load non-negative int32 numbers as int64 scalars, two to a load."""
        pairs = [self.builder.load(self.get_pointer(index + n, 2, I64), align=4) for n in range(0, count, 2)]
        word_pairs = [
            (self.builder.and_(pair, I64(0xFFFFFFFF)), self.builder.lshr(pair, I64(32))) for pair in pairs
        ]
        return [Vector(self.emitter, word) for word_pair in word_pairs for word in word_pair]

    def gather(self, indices: Vector) -> Vector:
        return self.gather_rows(indices, 1)[0]

    def gather_rows(self, indices: Vector, row_length: int) -> list[Vector]:
        """Load a row from each index on, and return the columns. This is faster than gather instructions."""
        rows = [self.load(index, row_length) for index in indices.list_lanes()]
        if row_length > len(rows):
            return [concatenate(rows)[column::row_length] for column in range(row_length)]
        return transpose([concatenate(rows[n::row_length]) for n in range(row_length)])

    def accumulate(self, index: Index, value: Vector) -> None:
        self[index] = self.load(index, value.lanes) + value

    def accumulate_lane_sums(self, index: Index, vectors: Sequence[Vector]) -> None:
        """Add the sum of each vector's lanes to one element."""
        for n, sums in enumerate(sum_lanes(vectors)):
            start = n * sums.lanes
            self.accumulate(index + start, sums[: len(vectors) - start].to(self.element))

    def prefetch(self, index: Vector) -> None:
        """Prefetch a line into the L2 cache. A prefetch cannot fault, so any index is safe."""
        address = self.builder.bitcast(self.builder.gep(self.data, [index.raw]), cgutils.voidptr_t)
        _call_function(self.builder, "llvm.prefetch.p0", ir.VoidType(), [address, I32(0), I32(2), I32(1)])

    def zeros(self, lanes: int) -> Vector:
        return Vector(self.emitter, ir.VectorType(self.element, lanes)(None))

    def _make_mask(self, count: Vector, lanes: int) -> Any:
        return (Vector(self.emitter, ir.VectorType(I32, lanes)(list(range(lanes)))) < count.to(I32)).raw

    def _access_masked(
        self, count: Vector, lanes: int, access_masked: Callable[[], Any], access_all: Callable[[], Any]
    ) -> Any:
        """Without AVX-512, a masked access costs up to ten plain ones, so full vectors avoid it."""
        if get_register_bytes() == 64:
            return access_masked()
        results = []
        with self.builder.if_else((count < lanes).raw, likely=False) as branches:
            for branch, access in zip(branches, (access_masked, access_all), strict=True):
                with branch:
                    results.append((access(), self.builder.block))
        if results[1][0] is None:
            return None
        merged = self.builder.phi(results[0][0].type)
        for result in results:
            merged.add_incoming(*result)
        return merged

    def load_masked(self, index: Index, lanes: int, count: Vector) -> Vector:
        """Load `count` elements, at most `lanes`, and fill the rest with zeros."""
        zeros = self.zeros(lanes).raw
        name = f"llvm.masked.load.{_mangle_type(zeros.type)}.p0"
        pointer = self.get_pointer(index, count, zeros.type)
        operands = [pointer, I32(self.element_bytes), self._make_mask(count, lanes), zeros]
        load = partial(_call_function, self.builder, name, zeros.type, operands)
        loaded = self._access_masked(count, lanes, load, lambda: self.load(index, lanes).raw)
        return Vector(self.emitter, loaded)

    def store_masked(self, index: Index, value: Vector, count: Vector) -> None:
        name = f"llvm.masked.store.{_mangle_type(value.raw.type)}.p0"
        pointer = self.get_pointer(index, count, value.raw.type)
        operands = [value.raw, pointer, I32(self.element_bytes), self._make_mask(count, value.lanes)]
        store = partial(_call_function, self.builder, name, ir.VoidType(), operands)
        self._access_masked(count, value.lanes, store, partial(self.__setitem__, index, value))
