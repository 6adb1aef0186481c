"""The small expression graph that every kernel is printed from.

A node stands for `width` numbers in each *lane*. A lane is one ensemble member (or one run of a field's elements), and
only `any_lane` looks across lanes. Nodes are interned, so equal expressions are the same object and are computed once.
"""

from __future__ import annotations

import functools
import operator
import threading
import weakref
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any

type Operand = Node | float

NARROW = 8
"""Values up to this wide are kept component by component, in registers."""

BITS = {"bool": 1, "i32": 32, "u32": 32, "f32": 32, "i64": 64, "u64": 64, "f64": 64}
_COMPARISONS = {"lt", "le", "eq", "ne"}
_STRUCTURAL = {"slot", "variable", "iota", "load", "rows", "plane", "gather", "sum", "sums", "peak", "dense"}
_STRUCTURAL |= {"dense_each", "any", "fetch", "checked"}
_interning = threading.RLock()
_interned: weakref.WeakValueDictionary[tuple, Node] = weakref.WeakValueDictionary()


def _operator(op: str, swap: bool = False) -> Callable[[Node, Operand], Node]:
    return (lambda a, b: apply(op, b, a)) if swap else (lambda a, b: apply(op, a, b))


class Node:
    """One operation. `varying` is false where all lanes hold the same value. `==` is identity: use `eq` for values."""

    __slots__ = ("__weakref__", "args", "attr", "dtype", "op", "varying", "width")

    def __init__(self, op: str, args: tuple[Node, ...], attr: Any, dtype: str, width: int, varying: bool) -> None:
        self.op, self.args, self.attr, self.dtype, self.width, self.varying = op, args, attr, dtype, width, varying

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", True)
    __floordiv__ = _operator("quotient")  # of non-negative integers
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")
    __lshift__, __rshift__ = _operator("shl"), _operator("shr")
    __lt__, __gt__ = _operator("lt"), _operator("lt", True)
    __le__, __ge__ = _operator("le"), _operator("le", True)
    eq, ne = _operator("eq"), _operator("ne")

    def __neg__(self) -> Node:
        return apply("neg", self)

    def __abs__(self) -> Node:
        return apply("abs", self)

    def __invert__(self) -> Node:
        return self ^ True

    def __getitem__(self, index: int | slice) -> Node:
        chosen = range(self.width)[index]
        return gather([self], chosen if isinstance(chosen, range) else [chosen])

    def __bool__(self) -> bool:
        raise TypeError("a node has no value until its kernel runs: use `where`")

    def to(self, dtype: str) -> Node:
        """Convert by value."""
        return self if dtype == self.dtype else apply("cast", self, attr=dtype)

    def view(self, dtype: str) -> Node:
        """Reinterpret the bits."""
        return self if dtype == self.dtype else apply("bitcast", self, attr=dtype)

    @property
    def pointwise(self) -> bool:
        """Whether component k depends on component k of the arguments alone."""
        return self.op not in _STRUCTURAL

    @property
    def real(self) -> bool:
        return self.dtype[0] == "f"


def make(op: str, args: Iterable[Node], attr: Any, dtype: str, width: int = 1, varying: bool = True) -> Node:
    """The one node with these fields."""
    args = tuple(args)
    key = (op, tuple(map(id, args)), repr(attr) if op == "const" else attr, dtype, width, varying)
    with _interning:
        return _interned.setdefault(key, Node(op, args, attr, dtype, width, varying))


def const(value: float, dtype: str) -> Node:
    return make("const", (), float(value) if dtype[0] == "f" else int(value), dtype, varying=False)


def slot(name: str, offset: int, dtype: str, width: int = 1) -> Node:
    """A placeholder for part of a named input, which a program binds to memory, a loop variable or noise."""
    return make("slot", (), (name, offset), dtype, width)


def apply(op: str, *operands: Operand, attr: Any = None) -> Node:
    """A pointwise operation. Operands of width one, and Python numbers, broadcast."""
    values = operands[1:] if op == "where" else operands
    dtype = next(x.dtype for x in values if isinstance(x, Node))
    args = [x if isinstance(x, Node) else const(x, dtype) for x in operands]
    if op in ("add", "mul"):
        for kept, other in (args, args[::-1]):
            if other.op == "const" and other.attr == (1 if op == "mul" else 0):
                return kept
    width = max(x.width for x in args)
    assert all(x.width in (1, width) for x in args), op
    assert all(x.dtype == dtype for x in args[op == "where" :]), (op, [x.dtype for x in args])
    dtype = "bool" if op in _COMPARISONS else attr if op in ("cast", "bitcast") else dtype
    return make(op, args, attr, dtype, width, width > 1 or any(x.varying for x in args))


def where(condition: Node, a: Operand, b: Operand) -> Node:
    return apply("where", condition, a, b)


def fma(a: Operand, b: Operand, c: Operand) -> Node:
    """a * b + c with one rounding."""
    return apply("fma", a, b, c)


def at_most(x: Node, limit: Operand) -> Node:
    """min(x, limit); a NaN in x stays."""
    return where(x > limit, limit, x)


def at_least(x: Node, limit: Operand) -> Node:
    """max(x, limit); a NaN in x stays."""
    return where(x < limit, limit, x)


def surrogate(value: Node, proxy: Operand) -> Node:
    """The value of `value` with the derivative of `proxy`. A constant proxy detaches."""
    return apply("surrogate", value, proxy)


def checked(value: Node, condition: Node) -> Node:
    """`value`, from a run that counts only if `condition`, of width one, holds in every lane at every step."""
    return make("checked", [value, condition], None, value.dtype, value.width)


def iota(width: int, dtype: str) -> Node:
    return const(0, dtype) if width == 1 else make("iota", (), None, dtype, width, varying=False)


def components(node: Node) -> list[tuple[Node, int]]:
    """Where each component of a node is computed, seen through a gather."""
    if node.op != "gather":
        return [(node, k) for k in range(node.width)]
    pool = [(source, k) for source in node.args for k in range(source.width)]
    return [pool[k] for k in node.attr]


def gather(sources: Sequence[Node], indices: Iterable[int]) -> Node:
    """Component k is component `indices[k]` of the sources laid end to end."""
    pool = [component for source in sources for component in components(source)]
    chosen = [pool[k] for k in indices]
    first, start = chosen[0]
    if all(source is first and k == start + n for n, (source, k) in enumerate(chosen)):
        if len(chosen) == first.width:
            return first
        if first.op == "slot":
            return slot(first.attr[0], first.attr[1] + start, first.dtype, len(chosen))
    offsets: dict[Node, int] = {}
    total = 0
    for source, _ in chosen:
        if source not in offsets:
            offsets[source], total = total, total + source.width
    return make("gather", offsets, tuple(offsets[source] + k for source, k in chosen), first.dtype, len(chosen))


def concat(nodes: Sequence[Node]) -> Node:
    return gather(nodes, range(sum(node.width for node in nodes)))


def widen(node: Node, width: int) -> Node:
    """Broadcast a node of width one."""
    return node if node.width == width else gather([node], [0] * width)


def reduce(op: str, node: Node) -> Node:
    """The "sum" of the components, or their "peak": the largest, with no derivative and no promise about NaN."""
    return node if node.width == 1 else make(op, [node], None, node.dtype)


def all_checks(root: Node) -> Node | None:
    """Whether a lane passes every check behind `root`, if there is any."""
    conditions = [x.args[1] for x in ordered([root]) if x.op == "checked"]
    return functools.reduce(operator.and_, dict.fromkeys(conditions)) if conditions else None


def any_lane(condition: Node) -> Node:
    """Whether a condition of width one holds in any lane of the tile."""
    return make("any", [condition], None, "bool", varying=False) if condition.varying else condition


def sums(node: Node, groups: int) -> Node:
    """The sums of `groups` equally long runs of consecutive components."""
    if min(groups, node.width // groups) > NARROW:
        return make("sums", [node], None, node.dtype, groups)
    return separate_sums(node, groups)


def separate_sums(node: Node, groups: int) -> Node:
    """`sums` as one sum for each group, or one addition for each term, whichever takes fewer nodes."""
    terms = node.width // groups
    if groups < terms:
        return concat([reduce("sum", run) for run in runs(node, groups)])
    return sum((node[k::terms] for k in range(1, terms)), node[::terms])


def fetch(table: Node, index: Node) -> Node:
    """Component k is `table[index[k]]`, for a table that all lanes share in memory, as the weights of `dense` are.

    `index` holds whole numbers in a floating-point type. Any other value, NaN too, still reads inside the table.
    """
    if table.width == 1:
        return widen(table, index.width)
    inside = at_most(where(index > 0, index, 0), table.width - 1)
    return make("fetch", [table, inside.to("i32")], None, table.dtype, index.width)


def dense(x: Node, weights: Node, outputs: int, transposed: bool) -> Node:
    """W x, for weights that all lanes share: a row-major (outputs, inputs) matrix, or its transpose.

    x may be several vectors end to end, such as one for each particle, and then so is the result.
    """
    if weights.width == 1:
        return weights * x
    count = x.width * outputs // weights.width
    if count > NARROW:
        return make("dense_each", [x, weights], (transposed, count), x.dtype, count * outputs)
    if count > 1:
        return separate_dense(x, weights, count, transposed)
    if min(x.width, outputs) > 1 and max(x.width, outputs) > NARROW:
        return make("dense", [x, weights], transposed, x.dtype, outputs)
    if x.width == 1:
        return weights * x
    rows = [weights[output::outputs] for output in range(outputs)] if transposed else runs(weights, outputs)
    return concat([reduce("sum", row * x) for row in rows])


def runs(node: Node, count: int) -> list[Node]:
    """A node cut into `count` equally long parts."""
    length = node.width // count
    return [node[n * length : (n + 1) * length] for n in range(count)]


def separate_dense(x: Node, weights: Node, count: int, transposed: bool) -> Node:
    """`dense` of `count` vectors, as one product for each."""
    return concat([dense(part, weights, weights.width // part.width, transposed) for part in runs(x, count)])


def ordered(roots: Iterable[Node], known: Container[Node] = ()) -> list[Node]:
    """The nodes behind `roots`, each after its arguments, leaving out `known` ones and what only they need."""
    seen: set[Node] = set()
    result = []
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, ready = stack.pop()
        if ready:
            result.append(node)
        elif node not in seen and node not in known:
            seen.add(node)
            stack.append((node, True))
            stack.extend((arg, False) for arg in reversed(node.args))
    return result


def dependents(roots: Sequence[Node], source: Callable[[Node], bool]) -> set[Node]:
    """The nodes behind `roots` that are, or are computed from, a slot that `source` accepts."""
    found: set[Node] = set()
    for node in ordered(roots):
        if (node.op == "slot" and source(node)) or not found.isdisjoint(node.args):
            found.add(node)
    return found


def first_reached(roots: Sequence[Node], among: Container[Node]) -> list[Node]:
    """Those of some nodes that `roots` read directly, or through nodes that are not among them."""
    reached = [*roots, *(arg for node in ordered(roots, among) for arg in node.args)]
    return list(dict.fromkeys(x for x in reached if x in among))


def rewrite(roots: Sequence[Node], memo: dict[Node, Node], rule: Callable[[Node], Node] = lambda x: x) -> list[Node]:
    """Rebuild `roots` with the replacements in `memo`, which grows, passing every other node through `rule`."""
    for node in ordered(roots, memo):
        args = [memo[arg] for arg in node.args]
        if node.op == "gather":
            rebuilt = gather(args, node.attr)
        elif args and node.pointwise:
            rebuilt = apply(node.op, *args, attr=node.attr)
        else:
            rebuilt = make(node.op, args, node.attr, node.dtype, node.width, node.varying)
        memo[node] = rule(rebuilt)
    return [memo[root] for root in roots]


def slots(roots: Iterable[Node], name: str) -> list[Node]:
    """The placeholders of one input that `roots` depend on."""
    return [node for node in ordered(roots) if node.op == "slot" and node.attr[0] == name]


def bind(roots: Sequence[Node], **inputs: Node | Callable[[int, int], Node]) -> list[Node]:
    """Put values in place of the named slots: slices of a node, or what a function of (offset, width) returns."""

    def rule(node: Node) -> Node:
        if node.op != "slot" or node.attr[0] not in inputs:
            return node
        source, offset = inputs[node.attr[0]], node.attr[1]
        return source[offset : offset + node.width] if isinstance(source, Node) else source(offset, node.width)

    return rewrite(roots, {}, rule)
