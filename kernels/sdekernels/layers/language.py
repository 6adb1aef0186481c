"""Python operators over LLVM values, so that a hand-written kernel reads like the loop that it is.

Running a kernel's Python function writes its code. `for i in k.range(n)` becomes a loop, while Python's own
loops and lists unroll into registers. Memory is float32, and `pointer[i]` is the vector that starts at number i.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from llvmlite import ir

from ..cpu import matrices
from ..cpu.pointwise import pointwise
from ..cpu.vectors import I64, Builder, Value, constant
from ..ir.functions import clipped_exp
from ..ir.graph import ordered, slot

F32 = ir.FloatType()


def _operator(on_floats: str, on_integers: str, reflected: bool = False) -> Callable[[Number, Any], Number]:
    def apply(self: Number, other: Any) -> Number:
        k, b = self.k, self.k.builder
        if self.value.type == I64:
            pair = self.value, k.integer(other)
            return Number(k, getattr(b, on_integers)(*(pair[::-1] if reflected else pair)))
        pair = self.value, k.vector(other).value
        return Number(k, getattr(b, on_floats)(*(pair[::-1] if reflected else pair), flags=("contract", "nsz")))

    return apply


class Number:
    """An integer, or a vector of floats."""

    def __init__(self, k: Writer, value: Value) -> None:
        self.k, self.value = k, value

    __add__ = __radd__ = _operator("fadd", "add")
    __mul__ = __rmul__ = _operator("fmul", "mul")
    __sub__, __rsub__ = _operator("fsub", "sub"), _operator("fsub", "sub", reflected=True)
    __truediv__, __rtruediv__ = _operator("fdiv", ""), _operator("fdiv", "", reflected=True)
    __floordiv__, __mod__ = _operator("", "udiv"), _operator("", "urem")

    def __neg__(self) -> Number:
        return 0 - self

    def __lt__(self, other: Any) -> Value:
        if self.value.type == I64:
            return self.k.builder.icmp_signed("<", self.value, self.k.integer(other))
        return self.k.builder.fcmp_ordered("<", self.value, self.k.vector(other).value)


class Pointer:
    def __init__(self, k: Writer, value: Value) -> None:
        self.k, self.value = k, value

    def __add__(self, offset: Number | int) -> Pointer:
        return Pointer(self.k, self.k.builder.at(self.value, self.k.integer(offset)))

    def __getitem__(self, offset: Number | int) -> Number:
        return Number(self.k, self.k.builder.read(self.value, self.k.integer(offset), self.k.lanes))

    def __setitem__(self, offset: Number | int, vector: Number | float) -> None:
        self.k.builder.write(self.k.vector(vector).value, self.value, self.k.integer(offset))

    def splat(self, offset: Number | int) -> Number:
        """One number in every lane."""
        return Number(self.k, self.k.builder.splat(self.k.builder.load((self + offset).value)))

    def strided(self, stride: Number) -> Callable[[int], Number]:
        return lambda index: self[index * stride]

    def every(self, stride: Number) -> Number:
        """The vector of the numbers `stride` apart."""
        b, vector = self.k.builder, self.k.vector(0).value
        for lane in range(self.k.lanes):
            vector = b.insert_element(vector, b.load((self + lane * stride).value), I64(lane))
        return Number(self.k, vector)

    def prefetch(self) -> None:
        self.k.builder.prefetch(self.value)

    def put(self, offset: Number | int, vector: Number | float) -> None:
        """Store the first lane alone."""
        b = self.k.builder
        b.store(b.extract_element(self.k.vector(vector).value, I64(0)), (self + offset).value)


class Writer:
    """Writes one worker's code. Its `arguments` are the next item, the number of items, and then the kernel's own."""

    def __init__(self, builder: Builder, worker: Value, scratch: Value, arguments: Value) -> None:
        self.builder, self.lanes, self.scratch_floats = builder, builder.lanes, 0
        self._arguments, self._words = arguments, 2
        self._scratch = Pointer(self, builder.bitcast(scratch, F32.as_pointer()))

    def _word(self, index: int) -> Number:
        return Number(self, self.builder.load(self.builder.at(self._arguments, index)))

    def _pointer(self, address: Number) -> Pointer:
        return Pointer(self, self.builder.inttoptr(address.value, F32.as_pointer()))

    def integers(self, count: int) -> list[Number]:
        """The next `count` arguments."""
        self._words += count
        return [self._word(index) for index in range(self._words - count, self._words)]

    def pointers(self, count: int) -> list[Pointer]:
        return [self._pointer(address) for address in self.integers(count)]

    def scratch(self, floats: int, zeroed: bool = False) -> Pointer:
        """Memory of this worker's own."""
        pointer = self._scratch + self.scratch_floats
        self.scratch_floats += -(-floats // 16) * 16
        if zeroed:
            for i in self.range(floats, self.lanes):
                pointer[i] = 0
        return pointer

    def remaining_scratch(self) -> Pointer:
        """The scratch whose size the launch gives. Ask for it after all the rest."""
        return self._scratch + self.scratch_floats

    def table(self, numbers: Sequence[float]) -> Pointer:
        return Pointer(self, self.builder.table(np.array(numbers, np.float32), F32))

    def registers(self, count: int) -> list[Pointer]:
        """Vectors that start at zero and can change inside a loop. Each is at index 0 of its pointer."""
        b = self.builder
        cells = [Pointer(self, b.bitcast(b.local(b.vector_type("f32")), F32.as_pointer())) for _ in range(count)]
        for cell in cells:
            cell[0] = 0
        return cells

    def items(self) -> Iterator[Number]:
        """A loop over the launch's items, each of which goes to whichever worker is free."""
        with self.builder.claimed(self._arguments, self._word(1).value) as item:
            yield Number(self, item)

    def range(self, stop: Number | int, step: int = 1) -> Iterator[Number]:
        with self.builder.counted(self.integer((stop + (step - 1)) // step)) as index:
            yield Number(self, index) * step

    def function(self, body: Callable[..., None], pointers: int) -> Callable[..., None]:
        """`body` as a function of pointers that do not overlap, compiled once however often it is called."""
        kind = ir.FunctionType(ir.VoidType(), [F32.as_pointer()] * pointers)
        caller = self.builder
        function = ir.Function(caller.module, kind, caller.module.get_unique_name("part"))
        function.linkage = "internal"
        function.attributes.add("noinline")
        for argument in function.args:
            argument.add_attribute("noalias")
        self.builder = Builder(function.append_basic_block(), self.lanes, caller.register_bits, caller.features)
        body(*(Pointer(self, argument) for argument in function.args))
        self.builder.ret_void()
        self.builder = caller
        return lambda *arguments: self.builder.call(function, [argument.value for argument in arguments])

    def integer(self, value: Number | int) -> Value:
        return value.value if isinstance(value, Number) else I64(value)

    def vector(self, value: Number | float) -> Number:
        return value if isinstance(value, Number) else Number(self, constant(F32, [float(value)] * self.lanes))

    def where(self, condition: Value, a: Any, b: Any) -> Any:
        """`a` if the condition holds, or else `b`, which is of the same kind or a Python number."""
        other = b.value if isinstance(b, Number | Pointer) else self.integer(b) if a.value.type == I64 else None
        return type(a)(self, self.builder.select(condition, a.value, other or self.vector(b).value))

    def shuffle(self, a: Number, b: Number, indices: Sequence[int]) -> Number:
        return Number(self, self.builder.shuffle(a.value, b.value, indices))

    def transposed(self, rows: Sequence[Number]) -> list[Number]:
        """A square of vectors, turned about its diagonal."""
        return [Number(self, value) for value in self.builder.transposed([row.value for row in rows])]

    def minimum(self, a: Number, b: Number | float) -> Number:
        """`b` where `a` is NaN."""
        return self.where(a < b, a, b)

    def as_float(self, integer: Number) -> Number:
        return Number(self, self.builder.splat(self.builder.sitofp(integer.value, F32)))

    def total(self, x: Number, combine: Callable[[Number, Number], Number] = operator.add) -> Number:
        """The sum of the lanes, in every lane."""
        for bit in range(self.lanes.bit_length() - 1):
            x = combine(x, self.shuffle(x, x, [i ^ (1 << bit) for i in range(self.lanes)]))
        return x

    def sqrt(self, x: Number) -> Number:
        return Number(self, self.builder.intrinsic("sqrt", x.value))

    def exp(self, x: Number) -> Number:
        """Of x clipped to [-80, 80]."""
        argument = slot("x", 0, "f32")
        result, values = clipped_exp(argument), {argument: x.value}
        for node in ordered([result], values):
            values[node] = pointwise(self.builder, node, [values[arg] for arg in node.args])
        return Number(self, values[result])

    def products(
        self,
        starts: Sequence[Pointer],
        stride: Number | int,
        corner: Pointer,
        step: Number | int,
        shape: tuple[Any, int],
    ) -> list[list[Number]]:
        """result[i][j] = the sum over d of starts[i][d * stride] times vector j of the row at corner + d * step.

        `shape` is the depth, and the number of vectors j.
        """
        b, (depth, vectors) = self.builder, shape
        sums = matrices.products(
            b,
            (len(starts), [b.vector_type("f32")] * vectors),
            self.integer(depth),
            lambda i, d: starts[i].splat(Number(self, d) * stride).value,
            lambda j, d: (corner + Number(self, d) * step)[j * self.lanes].value,
        )
        return [[Number(self, total) for total in row] for row in sums]
