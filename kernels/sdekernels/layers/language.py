"""Python operators over LLVM values, so that a hand-written kernel reads like the loop that it is.

Running a kernel's Python function writes its code. `for i in k.range(n)` becomes a loop, while Python's own
loops and lists unroll into registers. Memory is float32, and `pointer[i]` is the vector that starts at number i.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from llvmlite import ir

from ..cpu.matrices import _transposed
from ..cpu.vectors import I32, I64, Builder, Value, constant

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
    """Writes `void kernel(int64 *block)`, which every worker runs.

    The block holds the next item and worker, the number of items, the scratch's address and stride, and the arguments.
    """

    def __init__(self, lanes: int) -> None:
        self.lanes, self.module, self.scratch_floats = lanes, ir.Module(), 0
        function = ir.Function(self.module, ir.FunctionType(ir.VoidType(), [I64.as_pointer()]), "kernel")
        self.builder = Builder(function.append_basic_block(), lanes)
        self._block, self._words = function.args[0], 5
        self._scratch = self._pointer(self._word(3) + self._claim(1) * self._word(4))

    def _word(self, index: int) -> Number:
        return Number(self, self.builder.load(self.builder.at(self._block, index)))

    def _claim(self, index: int) -> Number:
        return Number(self, self.builder.atomic_rmw("add", self.builder.at(self._block, index), I64(1), "monotonic"))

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
        kind = ir.ArrayType(F32, len(numbers))
        stored = ir.GlobalVariable(self.module, kind, self.module.get_unique_name("table"))
        stored.initializer, stored.global_constant, stored.linkage = kind(list(numbers)), True, "internal"
        return Pointer(self, stored.bitcast(F32.as_pointer()))

    def registers(self, count: int) -> list[Pointer]:
        """Vectors that start at zero and can change inside a loop. Each is at index 0 of its pointer."""
        b = self.builder
        cells = [Pointer(self, b.bitcast(b.local(b.vector_type("f32")), F32.as_pointer())) for _ in range(count)]
        for cell in cells:
            cell[0] = 0
        return cells

    def items(self) -> Iterator[Number]:
        """A loop over the launch's items, each of which goes to whichever worker is free."""
        b = self.builder
        head, body, after = (b.append_basic_block() for _ in range(3))
        b.branch(head)
        b.position_at_end(head)
        item = self._claim(0)
        b.cbranch(item < self._word(2), body, after)
        b.position_at_end(body)
        yield item
        b.branch(head)
        b.position_at_end(after)

    def range(self, stop: Number | int, step: int = 1) -> Iterator[Number]:
        with self.builder.counted(self.integer((stop + (step - 1)) // step)) as index:
            yield Number(self, index) * step

    def function(self, body: Callable[..., None], pointers: int) -> Callable[..., None]:
        """`body` as a function of pointers that do not overlap, compiled once however often it is called."""
        kind = ir.FunctionType(ir.VoidType(), [F32.as_pointer()] * pointers)
        function = ir.Function(self.module, kind, self.module.get_unique_name("part"))
        function.linkage = "internal"
        function.attributes.add("noinline")
        for argument in function.args:
            argument.add_attribute("noalias")
        caller, self.builder = self.builder, Builder(function.append_basic_block(), self.lanes)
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
        return [Number(self, value) for value in _transposed(self.builder, [row.value for row in rows])]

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
        """Of x clipped to [-80, 80], which keeps the result and its reciprocal normal. NaN stays NaN."""
        b, words = self.builder, ir.VectorType(I32, self.lanes)
        x = x * math.log2(math.e)
        x = self.where(x < -115, self.vector(-115), self.where(self.vector(115) < x, self.vector(115), x))
        rounded = x + (2**23 + 127)  # its low bits are now the exponent of 2 ** round(x)
        fraction, series = x - (rounded - (2**23 + 127)), self.vector(math.log(2) ** 6 / 720)
        for n in range(5, -1, -1):
            series = series * fraction + math.log(2) ** n / math.factorial(n)
        power = b.shl(b.bitcast(rounded.value, words), constant(I32, [23] * self.lanes))
        return series * Number(self, b.bitcast(power, x.value.type))
