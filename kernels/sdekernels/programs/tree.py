"""The Brownian tree: a path on [0, 1] as a function of the key and the time, with no state and no recursion.

Each dyadic interval has a number (the root is 1, and the halves of n are 2n and 2n + 1), which counts the normals that
split it. A query walks down from the root. The split with space-time areas is from Foster, Lyons and Oberhauser (2020).
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from ..ir.graph import Node, const, where
from ..ir.program import Program
from ..runtime import backends
from .layout import FieldTile, Keys, Runs, split_field

_RESULT_SCALE = 2
"""The place in `Tree.scales` of the factor for the results."""


def _half(right: Node, Z: Node, W: Node, w: Node) -> list[Node]:
    """W at an interval's start and its increment w, for one half of it. With Z ~ N(0, h), the left has (w + Z) / 2."""
    left = (w + Z) * 0.5
    return [W + left * right.to("f64"), where(right, w - left, left)]


def _half_with_area(right: Node, h: Node, Z: Node, N: Node, W: Node, w: Node, I: Node, H: Node) -> list[Node]:
    """The same with I, the integral of W up to the start, and the space-time area H. Z and N are N(0, h).

    w_left = w / 2 + 3 H / 2 + Z / 4,    H_left and H_right = H / 4 - Z / 8 +- N / sqrt(48)
    """
    left = w * 0.5 + H * 1.5 + Z * 0.25
    common, apart = H * 0.25 - Z * 0.125, N * 48**-0.5
    passed = (W + left * 0.5 + common + apart) * (h * 0.5 * right.to("f64"))  # the integral over the left half
    half = [W + left * right.to("f64"), where(right, w - left, left)]
    return [*half, I + passed, common + apart * (1 - right.to("f64") * 2)]


def _descend(tile: FieldTile, x: Node, root: Sequence[Node]) -> list[Node]:
    """W(x), and its integral over time if `root` holds the space-time area beside the increment. All float64."""
    program, area = tile.program, len(root) > 1

    def split(x: Node, node: Node, h: Node, scale: Node, *path: Node) -> list[Node]:
        """Go into the half that holds x. `h` is the interval's length, and `scale` its root."""
        right = x >= 0.5
        draws = [tile.normals(node, ((node >> 32) << 2) + k, "f64") * scale for k in range(len(root))]
        place = [x * 2 - right.to("f64"), node * 2 + right.to("i64"), h * 0.5, scale * 0.5**0.5]
        return [*place, *(_half_with_area(right, h, *draws, *path) if area else _half(right, *draws, *path))]

    def level(_: Node, x: Node, *rest: Node) -> list[Node]:
        if x.varying:
            return split(x, *rest)
        return program.when((x > 0) & (x < 1), lambda: split(x, *rest), x, *rest)  # a dyadic time is reached early

    zero, one = program.zeros("f64", tile.runs.length), const(1, "f64")
    first = program.zeros("i64") + 1 if x.varying else const(1, "i64")
    path = [part for value in root for part in (zero, value)]
    x, _, h, _, W, w, *rest = program.loop(program.integer("depth"), level, x, first, one, one, *path)
    if not area:  # inside the last interval, the path is its conditional mean
        return [W + w * x]
    I, H = rest
    return [W + w * x + H * (x * (1 - x) * 6), I + (W + w * (x * 0.5) + H * (x * (3 - x * 2))) * (h * x)]


def build(backend: str, dtype: str, parts: int, keying: str, own_times: bool, runs: Runs) -> Program:
    program = Program(backends.module(backend).lanes("f32") // (2 if backend == "triton" else 1), narrow=False)

    def tile_body(number: Node) -> None:
        tile = FieldTile(program, number, keying, runs)
        zero = const(0, "i64")
        root = [tile.normals(zero, zero + k, "f64") * program.load("scales", "f64", k) for k in range(parts)]
        program.let(*tile.identity(), tile.block, tile.rows.offset, tile.rows.valid, *root)

        def time(row: Node) -> Node:
            if own_times:
                return program.load_rows("times", "f64", tile.per_member.shifted(row * program.integer("members")), 1)
            return program.load("times", "f64", row)

        def plane(row: Node, k: int) -> Node:
            return ((program.worker * program.integer("rows") + row) * parts + k) * runs.length

        def visit(row: Node) -> None:
            for k, value in enumerate(_descend(tile, time(row), root)):
                program.store_plane("visited", plane(row, k), value)

        def difference(interval: Node) -> None:
            ends = [program.load("index", "i64", interval * 2 + n) for n in range(2)]
            a, b = (
                [program.load_plane("visited", "f64", plane(row, k), runs.length) for k in range(parts)] for row in ends
            )
            results = [b[0] - a[0]]
            if parts > 1:
                length = time(ends[1]) - time(ends[0])
                results.append(where(length.eq(0), 0, (b[1] - a[1]) / length - (a[0] + b[0]) * 0.5))
            for k, result in enumerate(results):
                scaled = result * program.load("scales", "f64", _RESULT_SCALE)
                program.store_rows(f"out{k}", tile.rows.shifted(interval * tile.page), scaled.to(dtype))

        program.loop(program.integer("rows"), visit)
        program.barrier()
        program.loop(program.integer("intervals"), difference)
        program.barrier()

    program.tiles(tile_body)
    return program


_kernels = backends.Kernels(build)


@functools.lru_cache(64)
def _prepared(
    backend: str, dtype: torch.dtype, parts: int, keying: str, own_times: bool, members: int, size: int
) -> tuple[backends.Kernel, int, dict[str, int]]:
    kernel = _kernels(backend, backends.DTYPES[dtype], parts, keying, own_times, split_field(members, size, 1)[0])
    return kernel, *split_field(members, size, kernel.lanes)[1:]


@dataclass(frozen=True)
class Tree:
    """A path of `shape` = (members, size), `depth` levels deep, with one or two `parts`: increments, and areas too.

    `scales` has the standard deviations of the root's increment and area, and a factor for the results.
    """

    backend: str
    keys: Keys
    shape: tuple[int, int]
    depth: int
    parts: int
    scales: torch.Tensor
    dtype: torch.dtype

    def __call__(self, times: torch.Tensor, index: torch.Tensor, shape: Sequence[int]) -> list[torch.Tensor]:
        """Each part over some intervals. `index` is (intervals, 2): their ends among `times`.

        `times` is (rows,) or (rows, members). The results have `shape`, which must hold all the intervals.
        """
        results = [backends.empty(shape, self.dtype, times.device) for _ in range(self.parts)]
        if all(self.shape):
            keys, rows = self.keys, times.shape[0]
            kernel, tiles, layout = _prepared(
                self.backend, self.dtype, self.parts, keys.keying, times.dim() > 1, *self.shape
            )
            scratch = rows * self.parts * 4 * kernel.lanes
            workers = kernel.workers(tiles, 100 * rows * self.depth * self.parts, 8 * scratch)
            arguments = {**layout, **keys.arguments, "out0": results[0], "out1": results[-1], "scales": self.scales}
            arguments.update(times=times, rows=rows, index=index, intervals=index.shape[0], depth=self.depth)
            arguments["visited"] = times.new_empty(workers * scratch)
            kernel(tiles, workers, arguments)
        return results
