"""The Brownian tree: a path on [0, 1] as a function of the key and the time, with no state and no recursion.

Each dyadic interval has a number (the root is 1, and the halves of n are 2n and 2n + 1), which counts the normals that
split it. A query walks down from the root. The split with space-time areas is from Foster, Lyons and Oberhauser (2020).
"""

from __future__ import annotations

from collections.abc import Sequence

import torch

from .. import backends
from ..graph import Node, const, where
from ..program import Program
from .layout import FieldTile, Keys, Runs, split_field


def _descend(tile: FieldTile, x: Node, levels: Node, root: Sequence[Node]) -> list[Node]:
    """W(x), and its integral over time if `root` holds the space-time area beside the increment. All float64."""
    program, area = tile.program, len(root) > 1

    def split(_: Node, x: Node, node: Node, h: Node, scale: Node, *path: Node) -> list[Node]:
        right = x >= 0.5
        draws = [tile.normals(node, ((node >> 32) << 2) + k, "f64") * scale for k in range(len(root))]
        place = [x * 2 - right.to("f64"), node * 2 + right.to("i64"), h * 0.5, scale * 0.5**0.5]
        if not area:
            W, w = path
            left = (w + draws[0]) * 0.5
            return [*place, W + left * right.to("f64"), where(right, w - left, left)]
        W, w, I, H = path
        left, common, apart = w * 0.5 + H * 1.5 + draws[0] * 0.25, H * 0.25 - draws[0] * 0.125, draws[1] * 48**-0.5
        passed = (W + left * 0.5 + common + apart) * (h * 0.5 * right.to("f64"))
        half = [W + left * right.to("f64"), where(right, w - left, left)]
        return [*place, *half, I + passed, common + apart * (1 - right.to("f64") * 2)]

    zero, one = program.zeros("f64", tile.runs.length), const(1, "f64")
    first = program.zeros("i64") + 1 if x.varying else const(1, "i64")
    path = [part for value in root for part in (zero, value)]
    x, _, h, _, W, w, *rest = program.loop(levels, split, x, first, one, one, *path)
    if not area:  # inside the last interval, the path is its conditional mean
        return [W + w * x]
    I, H = rest
    return [W + w * x + H * (x * (1 - x) * 6), I + (W + w * (x * 0.5) + H * (x * (3 - x * 2))) * (h * x)]


def build(backend: str, dtype: str, parts: int, each: bool, own_times: bool, runs: Runs) -> Program:
    program = Program(backends.module(backend).lanes("f32") // (2 if backend == "triton" else 1), narrow=False)

    def tile_body(number: Node) -> None:
        tile = FieldTile(program, number, each, runs)
        zero = const(0, "i64")
        root = [tile.normals(zero, zero + k, "f64") * program.load("scales", "f64", k) for k in range(parts)]
        program.let(*tile.identity(), tile.block, tile.rows.offset, tile.rows.valid, *root)

        def query(row: Node, x0: Node, *before: Node) -> list[Node]:
            levels, output = (program.load("index", "i64", row * 2 + k) for k in range(2))
            if own_times:
                x = program.load_rows("times", "f64", tile.per_member.shifted(row * program.integer("members")), 1)
            else:
                x = program.load("times", "f64", row)
            now = _descend(tile, x, levels, root)

            def store() -> None:
                results = [now[0] - before[0]]
                if parts > 1:
                    results.append(where(x.eq(x0), 0, (now[1] - before[1]) / (x - x0) - (now[0] + before[0]) * 0.5))
                for k, result in enumerate(results):
                    scaled = result * program.load("scales", "f64", 2)
                    program.store_rows(f"out{k}", tile.rows.shifted(output * tile.page), scaled.to(dtype))

            program.when(output >= 0, store)
            return [x, *now]

        start = program.zeros("f64") if own_times else const(0, "f64")
        program.loop(program.integer("rows"), query, start, *[program.zeros("f64", runs.length)] * parts)

    program.tiles(tile_body)
    return program


_kernels = backends.Kernels(build)


def query(
    backend: str,
    keys: Keys,
    times: torch.Tensor,
    index: torch.Tensor,
    scales: torch.Tensor,
    shape: tuple[int, int, int],
    parts: int,
    dtype: torch.dtype,
) -> list[torch.Tensor]:
    """The increment, and for two parts the space-time area, since the previous of `times`: (rows,) or (rows, members).

    `index` is (rows, 2): how many levels to descend, and the output to write, or -1. `scales` has the standard
    deviations of the root's increment and area, and a factor for the results. `shape` is (outputs, members, size).
    """
    results = [backends.empty(shape, dtype, times.device) for _ in range(parts)]
    if shape[1] * shape[2]:
        runs = split_field(shape[1], shape[2], 1)[0]
        kernel = _kernels(backend, backends.DTYPES[dtype], parts, keys.each, times.dim() > 1, runs)
        _, tiles, layout = split_field(shape[1], shape[2], kernel.lanes)
        arguments = {"times": times, "index": index, "scales": scales, "rows": len(index), **layout, **keys.arguments}
        arguments |= {f"out{k}": result for k, result in enumerate(results)}
        kernel(tiles, kernel.workers(tiles, 2000 * len(index) * parts), arguments)
    return results
