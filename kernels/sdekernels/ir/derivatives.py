"""Derivatives of a graph, as graphs. At kinks they follow torch's conventions."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from .functions import FUNCTIONS
from .graph import Node, apply, components, const, dense, gather, ordered, reduce, rewrite, slot, sums, where, widen

# op: (cotangent, result, *arguments) -> the cotangent of each argument
_RULES: dict[str, Callable[..., Sequence[Node | None]]] = {
    "add": lambda c, y, a, b: (c, c),
    "sub": lambda c, y, a, b: (c, -c),
    "mul": lambda c, y, a, b: (c * b, c * a),
    "div": lambda c, y, a, b: (c / b, -(c * (y / b))),
    "fma": lambda c, y, a, b, _: (c * b, c * a, c),
    "neg": lambda c, y, a: (-c,),
    "abs": lambda c, y, a: (c * ((a > 0).to(a.dtype) - (a < 0).to(a.dtype)),),
    "sqrt": lambda c, y, a: (c / (y + y),),
    "where": lambda c, y, chosen, a, b: (None, where(chosen, c, 0), where(chosen, 0, c)),
    "surrogate": lambda c, y, value, proxy: (None, c),
    "checked": lambda c, y, value, condition: (c, None),
    "mark": lambda c, y, a: (c,),
    "sum": lambda c, y, a: (widen(c, a.width),),
    "sums": lambda c, y, a: (gather([c], [k * y.width // a.width for k in range(a.width)]),),
    "fetch": lambda c, y, table, index: (None, None),
    "dense": lambda c, y, x, weights: (dense(c, weights, x.width, not y.attr), None),
    "dense_each": lambda c, y, x, weights: (dense(c, weights, x.width // y.attr[1], not y.attr[0]), None),
    "floor": lambda c, y, a: (None,),
    "cast": lambda c, y, a: (None,),
    "peak": lambda c, y, a: (None,),
}


@dataclass
class Pullback:
    """`leaves` maps each input that was reached to its cotangent.

    A dense layer's weights get a sum over lanes of outer products, listed as (weights, row factor, column factor).
    A table that is fetched from gets terms at some of its places, listed as (table, index, terms).
    """

    leaves: dict[Node, Node] = field(default_factory=dict)
    outers: list[tuple[Node, Node, Node]] = field(default_factory=list)
    scatters: list[tuple[Node, Node, Node]] = field(default_factory=list)


class _Piece(NamedTuple):
    """Part of a cotangent: component k of `terms` belongs to component `places[k]` of the whole."""

    terms: Node
    places: Sequence[int]


def _collect(pieces: Sequence[_Piece], width: int) -> Node:
    """Component k of the result is the sum of the terms that belong to it."""
    targets: list[list[int]] = [[] for _ in range(width)]
    for position, k in enumerate(k for piece in pieces for k in piece.places):
        targets[k].append(position)
    by_length = defaultdict(list)
    for k, group in enumerate(targets):
        if group:
            by_length[len(group)].append(k)
    parts = [const(-0.0, pieces[0].terms.dtype)]  # adding minus zero changes nothing, so compilers drop it
    places, filled = [0] * width, 1
    for alike in by_length.values():
        terms = gather([piece.terms for piece in pieces], [position for k in alike for position in targets[k]])
        parts.append(sums(terms, len(alike)))
        for place, k in enumerate(alike, filled):
            places[k] = place
        filled += len(alike)
    return gather(parts, places)


def _assembled(pieces: Sequence[_Piece], width: int) -> list[Node]:
    """Terms of a cotangent. Small pieces share one, or n slices of a value would cost n passes over all of it."""
    small = [piece for piece in pieces if 2 * piece.terms.width <= width]
    groups = [[piece] for piece in pieces if 2 * piece.terms.width > width]
    return [_collect(group, width) for group in (*groups, small) if group]


def _pieces(node: Node, cotangent: Node) -> Iterator[tuple[Node, _Piece]]:
    """What the cotangent of a gather gives each of its sources."""
    moves = defaultdict(list)
    for position, (source, k) in enumerate(components(node)):
        moves[source].append((position, k))
    for source, pairs in moves.items():
        positions, places = zip(*pairs, strict=True)
        yield source, _Piece(gather([cotangent], positions), places)


def _pull(node: Node, cotangent: Node) -> Sequence[Node | None]:
    if node.op in FUNCTIONS:
        return [cotangent * slope for slope in FUNCTIONS[node.op].slopes(node, *node.args)]
    return _RULES[node.op](cotangent, node, *node.args)


def vjp(outputs: Sequence[Node], cotangents: Sequence[Node], wanted: Callable[[Node], bool]) -> Pullback:
    """Pull `cotangents` back to the nodes that `wanted` accepts."""
    order = ordered(outputs)
    active: set[Node] = set()
    for node in order:
        if node.real and (wanted(node) or any(arg in active for arg in node.args)):
            active.add(node)
    pending: dict[Node, list[Node]] = defaultdict(list)
    for output, cotangent in zip(outputs, cotangents, strict=True):
        pending[output].append(cotangent)
    pieces: dict[Node, list[_Piece]] = defaultdict(list)
    result = Pullback()
    for node in reversed(order):
        if node not in active or not (pending[node] or pieces[node]):
            continue
        first, *others = pending[node] + _assembled(pieces[node], node.width)
        cotangent = sum(others, first)
        if wanted(node):
            result.leaves[node] = cotangent
            continue
        if node.op == "gather":
            for source, piece in _pieces(node, cotangent):
                pieces[source].append(piece)
            continue
        if node.op in ("dense", "dense_each") and node.args[1] in active:
            x, weights = node.args
            transposed = node.attr if node.op == "dense" else node.attr[0]
            result.outers.append((weights, x, cotangent) if transposed else (weights, cotangent, x))
        if node.op == "fetch":
            table, index = node.args
            result.scatters.append((table, index, cotangent))
        for arg, part in zip(node.args, _pull(node, cotangent), strict=True):
            if part is not None:
                pending[arg].append(reduce("sum", part) if arg.width == 1 else part)
    return result


def cotangent_of(whole: Node, leaves: dict[Node, Node]) -> Node:
    """The cotangent of a slot, put together from those of its slices."""
    name, start = whole.attr
    pieces = []
    for leaf, cotangent in leaves.items():
        first = leaf.attr[1] - start
        places = range(max(first, 0), min(first + leaf.width, whole.width))
        if leaf.attr[0] == name and places:
            pieces.append(_Piece(cotangent[places.start - first : places.stop - first], places))
    return widen(sum(_assembled(pieces, whole.width), const(-0.0, whole.dtype)), whole.width)


def named(*names: str) -> Callable[[Node], bool]:
    """Accepts the slots of these inputs."""
    return lambda node: node.op == "slot" and node.attr[0] in names


def mark(node: Node, name: Hashable) -> Node:
    """The same value under a name of its own, so that a derivative can tell its uses from those of an equal one."""
    return apply("mark", node, attr=name)


def unmarked(roots: Sequence[Node]) -> list[Node]:
    if not any(node.op == "mark" for node in ordered(roots)):
        return list(roots)
    return rewrite(roots, {}, lambda node: node.args[0] if node.op == "mark" else node)


def gradient(output: Node, argument: Node) -> Node:
    """The derivative of an `output` of width one by the slot `argument`."""
    return cotangent_of(argument, vjp([output], [const(1, output.dtype)], named(argument.attr[0])).leaves)


def jvp(output: Node, argument: Node, tangent: Node) -> Node:
    """The derivative of `output` along `tangent` of a marked `argument`: the transpose of the linear pullback."""
    dual = slot("dual", 0, output.dtype, output.width)
    pulled = vjp([output], [dual], lambda node: node is argument).leaves.values()
    return cotangent_of(dual, vjp(list(pulled), [tangent] * len(pulled), named("dual")).leaves)


def reads(output: Node, name: str) -> list[frozenset[int]]:
    """For each component of `output`, the components of the named input that it is computed from."""
    found: dict[Node, list[frozenset[int]]] = {}
    for node in ordered([output]):
        if named(name)(node):
            found[node] = [frozenset([node.attr[1] + k]) for k in range(node.width)]
        elif node.op == "gather":
            found[node] = [found[source][k] for source, k in components(node)]
        elif node.op == "checked":
            found[node] = found[node.args[0]]
        elif node.op == "fetch":
            found[node] = found[node.args[1]]
        elif node.op == "sums":
            terms, length = found[node.args[0]], node.args[0].width // node.width
            found[node] = [frozenset().union(*terms[k : k + length]) for k in range(0, len(terms), length)]
        elif node.pointwise and node.args:
            columns = [found[arg] * (node.width // arg.width) for arg in node.args]
            found[node] = [frozenset().union(*row) for row in zip(*columns, strict=True)]
        else:
            found[node] = [frozenset().union(*(found[node.args[0]] if node.args else ()))] * node.width
    return found[output]
