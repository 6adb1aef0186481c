"""Dense layers, and the outer products that are their weights' gradients.

Tensor cores multiply TF32 numbers, which keep 11 of float32's 24 bits. So each factor is split into a head, which is a
TF32 number, and a tail, which is the exact rest, and

    a b = tail(a) head(b) + head(a) tail(b) + head(a) head(b) + O(2^-20 |a b|).

The two small terms are summed apart from the large one, since a tensor core cuts its sums off and does not round them.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ..ir.graph import BITS, Node, components
from .blocks import Block
from .layout import interleaves, padded
from .source import TYPES
from .values import Value, Values

_LEAST = 16
"""The shortest side of a product in Triton."""

_PASSING = 4096
"""The weights that pass through shared memory together, in a layer that cannot stay there."""


class Factor(NamedTuple):
    """One side of a product. It has a `tail` if the product is split."""

    head: str
    tail: str | None = None


def side(width: int) -> int:
    """The side of a product for a value this wide."""
    return max(padded(width), _LEAST)


class Products:
    """`precision` is "split", "tf32" or "ieee". Weights may take `room` bytes of shared memory through a loop."""

    def __init__(self, values: Values, precision: str, room: int) -> None:
        self.values, self.precision, self.room = values, precision, room
        self.source, self.blocks, self.layout = values.source, values.blocks, values.layout

    def _on_tensor_cores(self, dtype: str) -> bool:
        return dtype == "f32" and self.precision != "ieee"

    def _factor(self, name: str, dtype: str, nearest: bool = False) -> Factor:
        """The head is cut off in one instruction, unless it should be the `nearest` or is all that is used."""
        if not self._on_tensor_cores(dtype):
            return Factor(name)
        bits = self.source.let(f"{name}.to(tl.int32, bitcast=True)")
        if nearest or self.precision == "tf32":
            bits = self.source.let(f"tl.where({name} == {name}, {bits} + 0x1000, {bits})")  # a NaN would carry over
        head = self.source.let(f"({bits} & -0x2000).to(tl.float32, bitcast=True)")
        return Factor(head, self.source.let(f"{name} - {head}") if self.precision == "split" else None)

    def _dot(self, a: str, b: str, total: str, dtype: str) -> str:
        """a b + total, where an empty `total` is zero."""
        precision = "tf32" if self._on_tensor_cores(dtype) else "ieee"
        return self.source.let(f"tl.dot({a}, {b}, {total or None}, '{precision}', out_dtype={TYPES[dtype]})")

    def _small_terms(self, a: Factor, b: Factor, total: str) -> str:
        if a.tail is None or b.tail is None:
            return total
        return self._dot(a.head, b.tail, self._dot(a.tail, b.head, total, "f32"), "f32")

    def _product(self, parts: Iterable[tuple[Factor, Factor]], dtype: str) -> str:
        """The sum of the parts' products."""
        small = large = ""
        for x, weights in parts:
            small = self._small_terms(x, weights, small)
            large = self._dot(x.head, weights.head, large, dtype)
        if not small:
            return large
        # The tail of an infinity is NaN. The minimum makes that finite, so that the heads decide.
        return self.source.let(f"{large} + tl.minimum({small}, {self.source.constant(1e38, dtype)})")

    def _paired(self, name: str, rows: int, columns: int, dtype: str) -> str:
        """Reorders the inputs of a product, alike in both factors.

        A tensor core leaves columns 2 q and 2 q + 1 of a result in the thread that must hold columns q and q + 4 of the
        next product's input. After this, one layer feeds the next without a number leaving its thread.
        """
        if not self._on_tensor_cores(dtype):
            return name
        groups = f"tl.reshape({name}, ({rows}, {columns // 8}, 4, 2))"
        return self.source.let(f"tl.reshape(tl.permute({groups}, (0, 1, 3, 2)), ({rows}, {columns}))")

    def _weights(self, dense: Node, address: str, inputs: Sequence[int], count: int) -> Factor:
        """The (count, outputs) matrix whose first rows are those of the listed inputs."""
        output_stride, input_stride = (1, dense.width) if dense.attr else (dense.args[0].width, 1)
        o = self.source.let(f"tl.arange(0, {side(dense.width)})[:, None]")
        i = self.blocks.listed(dict(enumerate(inputs)), count)
        mask = f"({o} < {dense.width}) & ({self.blocks.numbers(count)} < {len(inputs)})"
        matrix = self.source.let(f"tl.load({address} + ({o} * {output_stride} + {i} * {input_stride}), {mask}, 0)")
        paired = self._paired(matrix, side(dense.width), count, dense.dtype)
        return self._factor(self.source.let(f"tl.trans({paired})"), dense.dtype, nearest=True)

    def _stays(self, dense: Node) -> bool:
        """Whether a layer's weights stay in shared memory through the innermost loop."""
        x, weights = dense.args
        if not (self.values.is_fixed(weights) and self._on_tensor_cores(dense.dtype)):
            return False
        parts = 2 if self.precision == "split" else 1
        size = side(x.width) * side(dense.width) * parts * BITS[dense.dtype] // 8
        return self.source.claim("shared memory", (weights, dense.attr), size, self.room)

    def _inputs(self, x: Node) -> tuple[Block, list[int]]:
        """A layer's input, and which of its components each column holds.

        Where it is put together, as from t and y, the widest parts go first. They then stay in their threads, and only
        the weights are read in another order.
        """
        order = list(range(x.width))
        if x.op == "gather" and x in self.layout.blocks and not interleaves(x):
            origins = components(x)
            order.sort(key=lambda k: (-origins[k][0].width, x.args.index(origins[k][0]), origins[k][1]))
            block = self.values.gathered([origins[k] for k in order])
        else:
            block = self.values.block(x)
        block = self.blocks.resized(block, side(x.width))
        return self.blocks.filled(block, x.width, self.source.constant(0, x.dtype)), order

    def _times_weights(self, dense: Node) -> str:
        x, weights = dense.args
        block, order = self._inputs(x)

        def factor(part: Block) -> Factor:
            return self._factor(self._paired(self.blocks.full(part), self.layout.lanes, part.columns, x.dtype), x.dtype)

        if self._stays(dense):
            with self.source.before_loop():
                matrix = self._weights(dense, self.values.address(weights.attr, weights.args[0]), order, block.columns)
            return self._product([(factor(block), matrix)], x.dtype)
        address = self.values.unshared(self.values.address(weights.attr, weights.args[0]))
        count = min(block.columns, max(_PASSING // side(dense.width), _LEAST))

        def part(first: int) -> tuple[Factor, Factor]:
            matrix = self._weights(dense, address, order[first : first + count], count)
            return factor(self.blocks.resized(block, count, first)), matrix

        return self._product(map(part, range(0, x.width, count)), x.dtype)

    def _small_layer(self, dense: Node) -> list[str]:
        """Each thread's own multiply-adds, in the order in which the weights lie in memory."""
        x = self.values.components(dense.args[0])
        if dense.attr:
            order = [(i, o) for i in range(len(x)) for o in range(dense.width)]
        else:
            order = [(i, o) for o in range(dense.width) for i in range(len(x))]
        totals: dict[int, str] = {}
        for (i, o), weight in zip(order, self.values.weights(dense.args[1]), strict=True):
            totals[o] = self.source.let(f"{weight} * {x[i]} + {totals[o]}" if o in totals else f"{weight} * {x[i]}")
        return [totals[o] for o in range(dense.width)]

    def dense(self, node: Node) -> Value:
        if not self.layout.multiplies_blocks(node):
            return self._small_layer(node)
        result = Block(self._times_weights(node), side(node.width))
        if node in self.layout.blocks:
            return self.blocks.resized(result, padded(node.width))
        return [self.blocks.component(result, k, node.dtype) for k in range(node.width)]

    def _halves(self, block: Block) -> list[str]:
        """A block's lanes in two halves, such that each thread of a tensor core's result has one lane in each."""
        lanes, columns = self.layout.lanes, block.columns
        if lanes < 2 * _LEAST or not self.layout.products:
            return [self.blocks.full(block)]
        pairs = f"tl.permute(tl.reshape({self.blocks.full(block)}, ({lanes // 16}, 2, 8, {columns})), (0, 2, 3, 1))"
        return [self.source.let(f"tl.reshape({half}, ({lanes // 2}, {columns}))") for half in self.source.split(pairs)]

    def over_lanes(self, left: Block, right: Block, dtype: str) -> str:
        """left^T right. Half the lanes pass through shared memory at a time, which halves the registers too."""
        total = ""
        for rows, columns in zip(self._halves(left), self._halves(right), strict=True):
            a, b = self._factor(self.source.let(f"tl.trans({rows})"), dtype), self._factor(columns, dtype)
            total = self._dot(a.head, b.head, self._small_terms(a, b, total), dtype)
        return total
