"""LLVM vectors, loops and memory, as the CPU emitter and its micro-kernels use them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils

from ..ir.graph import BITS

type Value = Any  # llvmlite's classes carry no type information
I32, I64 = ir.IntType(32), ir.IntType(64)


def scalar_type(dtype: str) -> Value:
    return {"f32": ir.FloatType(), "f64": ir.DoubleType()}.get(dtype) or ir.IntType(BITS[dtype])


def is_vector(value: Value) -> bool:
    return isinstance(value.type, ir.VectorType)


def constant(kind: Value, numbers: Sequence[float]) -> Value:
    return ir.Constant(ir.VectorType(kind, len(numbers)), [kind(number) for number in numbers])


def _suffix(kind: Value) -> str:
    return f"v{kind.count}{kind.element.intrinsic_name}" if isinstance(kind, ir.VectorType) else kind.intrinsic_name


class Builder(ir.IRBuilder):
    """An instruction builder that knows the tile's lane count, the size of the CPU's registers, and what it can do."""

    def __init__(self, block: Value, lanes: int, register_bits: int, features: Sequence[str]) -> None:
        super().__init__(block)
        self.lanes, self.register_bits, self.features = lanes, register_bits, features

    def registers(self, kind: Value) -> int:
        """How many registers a vector of real numbers takes."""
        bits = 64 if isinstance(kind.element, ir.DoubleType) else 32
        return max(1, kind.count * bits // self.register_bits)

    def vector_type(self, dtype: str) -> Value:
        return ir.VectorType(scalar_type(dtype), self.lanes)

    def shuffle(self, a: Value, b: Value, indices: Sequence[int]) -> Value:
        return self.shuffle_vector(a, b, constant(I32, indices))

    def splat(self, value: Value, count: int = 0) -> Value:
        if is_vector(value):
            return value
        one = self.insert_element(ir.Constant(ir.VectorType(value.type, 1), ir.Undefined), value, I32(0))
        return self.shuffle(one, one, [0] * (count or self.lanes))

    def join(self, vectors: Sequence[Value]) -> Value:
        """Equally long vectors end to end, padded to a power of two of them."""
        while len(vectors) > 1:
            pairs = zip(vectors[::2], [*vectors[1::2], vectors[-1]], strict=False)
            vectors = [self.shuffle(a, b, range(2 * a.type.count)) for a, b in pairs]
        return vectors[0]

    def transposed(self, vectors: Sequence[Value]) -> list[Value]:
        """Transpose a square of vectors by swapping its off-diagonal blocks, at each power of two."""
        n, rows = len(vectors), list(vectors)
        for size in (1 << level for level in range(n.bit_length() - 1)):
            low = [k + n - size if k & size else k for k in range(n)]
            pairs = [(rows[k & ~size], rows[k | size]) for k in range(n)]
            rows = [self.shuffle(*pair, [i + (k & size) for i in low]) for k, pair in enumerate(pairs)]
        return rows

    def intrinsic(self, name: str, *args: Value, returns: Value = None) -> Value:
        return self.external(f"llvm.{name}.{_suffix(args[-1].type)}", returns or args[0].type, *args)

    def external(self, name: str, returns: Value, *args: Value) -> Value:
        kind = ir.FunctionType(returns, [arg.type for arg in args])
        return self.call(cgutils.get_or_insert_function(self.module, kind, name), args)

    def any(self, mask: Value) -> Value:
        return self.intrinsic("vector.reduce.or", mask, returns=ir.IntType(1)) if is_vector(mask) else mask

    def integer(self, value: Value | int) -> Value:
        return I64(value) if isinstance(value, int) else value

    def minimum(self, a: Value, b: Value) -> Value:
        return self.select(self.icmp_signed("<", a, b), a, b)

    def at(self, pointer: Value, index: Value) -> Value:
        return self.gep(pointer, [self.integer(index)])

    def bytes_at(self, address: Value) -> Value:
        return self.inttoptr(address, ir.IntType(8).as_pointer())

    def affine(self, index: Value, scale: int, offset: Value = 0) -> Value:
        """index * scale + offset."""
        return self.add(self.mul(self.integer(index), I64(scale)), self.integer(offset))

    def read(self, pointer: Value, index: Value, count: int) -> Value:
        """`count` consecutive numbers, at any alignment."""
        kind = ir.VectorType(pointer.type.pointee, count)
        return self.load(self.bitcast(self.at(pointer, index), kind.as_pointer()), align=4)

    def write(self, value: Value, pointer: Value, index: Value) -> None:
        self.store(value, self.bitcast(self.at(pointer, index), value.type.as_pointer()), align=4)

    def prefetch(self, pointer: Value) -> None:
        """Ask for a cache line that will be written. Any address is harmless."""
        address = self.bitcast(pointer, ir.IntType(8).as_pointer())
        self.external("llvm.prefetch.p0", ir.VoidType(), address, I32(1), I32(2), I32(1))

    def local(self, kind: Value, count: int = 1) -> Value:
        """Stack memory, which LLVM turns into registers if it is only indexed by constants."""
        with self.goto_entry_block():
            return self.alloca(kind, count)

    def spilled(self, vector: Value) -> Value:
        """A vector's lanes in stack memory, where a loop can index them."""
        lanes = self.local(vector.type.element, vector.type.count)
        self.write(vector, lanes, 0)
        return lanes

    def table(self, numbers: np.ndarray, kind: Value) -> Value:
        """Constant memory that holds an array of `kind`."""
        content = bytearray(numbers.tobytes())
        values = ir.Constant(ir.ArrayType(ir.IntType(8), len(content)), content)
        stored = cgutils.global_constant(self.module, self.module.get_unique_name("table"), values)
        stored.align = 64
        return stored.bitcast(kind.as_pointer())

    def entry(self, numbers: np.ndarray, index: Value) -> Value:
        """The integer `numbers[index]`: by formula if they are evenly spaced, or else from a table."""
        if isinstance(index, ir.Constant):
            return I64(int(numbers[index.constant]))
        strides = np.unique(np.diff(numbers))
        if len(strides) <= 1:
            return self.affine(index, int(strides.sum()), int(numbers[0]))
        return self.sext(self.load(self.at(self.table(numbers.astype(np.int32), I32), index)), I64)

    @contextmanager
    def claimed(self, counter: Value, count: Value) -> Iterator[Value]:
        """A loop over the numbers below `count`, each of which goes to whichever thread next asks `counter`."""
        head, body, after = (self.append_basic_block() for _ in range(3))
        self.branch(head)
        self.position_at_end(head)
        number = self.atomic_rmw("add", counter, I64(1), "monotonic")
        self.cbranch(self.icmp_signed("<", number, count), body, after)
        self.position_at_end(body)
        yield number
        self.branch(head)
        self.position_at_end(after)

    @contextmanager
    def counted(self, count: Value, going: Value = None) -> Iterator[Value]:
        """A loop that LLVM leaves as it is: it is vectorised already, and unrolling it only slows the compile.

        It ends early once the memory at `going`, if that is given, holds false.
        """

        def goes_on(index: Value) -> Value:
            below = self.icmp_signed("<", index, self.integer(count))
            return below if going is None else self.and_(below, self.load(going))

        before, body, after = self.block, self.append_basic_block(), self.append_basic_block()
        self.cbranch(goes_on(I64(0)), body, after)
        self.position_at_end(body)
        index = self.phi(I64)
        index.add_incoming(I64(0), before)
        yield index
        following = self.add(index, I64(1))
        index.add_incoming(following, self.block)
        branch = self.cbranch(goes_on(following), body, after)
        hints = [["llvm.loop.unroll.disable"], ["llvm.loop.isvectorized", I32(1)]]
        identity = self.module.add_metadata([self.module.get_unique_name("loop"), *hints])
        identity.operands = (identity, *identity.operands[1:])  # LLVM wants a loop's metadata to name itself first
        branch.set_metadata("llvm.loop", identity)
        self.position_at_end(after)

    def repeat(self, count: Value | int, body: Callable[[Value], object], unroll: bool) -> None:
        if unroll:
            for index in range(count):
                body(I64(index))
        else:
            with self.counted(count) as index:
                body(index)

    def blocks(self, count: int, size: int, body: Callable[[Value, int], object]) -> None:
        """Cover range(count) with `body(start, length)`: whole blocks in a loop, and then the remainder."""
        whole, rest = divmod(count, size)
        self.repeat(whole, lambda n: body(self.affine(n, size), size), unroll=whole <= 1)
        if rest:
            body(I64(whole * size), rest)
