"""The Wiener kernel: linear recurrences driven by the noise. It makes paths, plain normals and Brownian bridges."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from ..ir.graph import Node
from ..ir.program import Program
from ..runtime import backends
from .layout import FieldTile, Keys, Runs, split_field

_INDEX = ("step", "stream", "output")


def build(backend: str, dtype: str, parts: int, keying: str, runs: Runs, by_chance: bool = False) -> Program:
    """For each row: x[i] <- the sum over j of weights[row, i, j] [x, z][j], and out[output] = x if it has an output."""
    program = Program(backends.module(backend).lanes("f32"), narrow=False)

    def tile_body(number: Node) -> None:
        tile = FieldTile(program, number, keying, runs)
        draw = tile.chances if by_chance else tile.normals
        program.let(*tile.identity(), tile.block, tile.rows.offset, tile.rows.valid)

        def advance(row: Node, *x: Node) -> Sequence[Node]:
            step, stream, output = (program.load("index", "i64", row * len(_INDEX) + k) for k in range(len(_INDEX)))
            inputs = [*x, *(draw(step, stream + k, dtype) for k in range(parts))]
            start = row * (2 * parts * parts)
            following = []
            for i in range(parts):
                terms = [program.load("weights", dtype, start + (2 * parts * i + j)) * v for j, v in enumerate(inputs)]
                following.append(sum(terms[1:], terms[0]))
            program.let(*following)

            def store() -> None:
                for k, value in enumerate(following):
                    program.store_rows(f"out{k}", tile.rows.shifted(output * tile.page), value)

            program.when(output >= 0, store)
            return following

        program.loop(program.integer("rows"), advance, *[program.zeros(dtype, runs.length)] * parts)

    program.tiles(tile_body)
    return program


_kernels = backends.Kernels(build)


def walk(
    backend: str,
    keys: Keys,
    index: Tensor,
    weights: Tensor,
    outputs: int,
    members: int,
    size: int,
    by_chance: bool = False,
) -> list[Tensor]:
    """Run x <- A x + B z from x = 0, for every element of a (members, size) field, where x and z have k parts.

    `weights` is (rows, k, 2 k) and holds [A B]. `index` is (rows, 3): the step and first stream of the normals z, and
    the output that takes x, or -1. Returns k tensors of shape (outputs, members, size). If `by_chance`, z is a member's
    two chances.
    """
    rows, parts = weights.shape[:2]
    results = [backends.empty((outputs, members, size), weights.dtype, weights.device) for _ in range(parts)]
    if rows * members * size:
        runs, tiles, layout = split_field(members, size, backends.module(backend).lanes("f32"))
        kernel = _kernels(backend, backends.DTYPES[weights.dtype], parts, keys.keying, runs, by_chance)
        arguments = {"index": index, "weights": weights, "rows": rows, **layout, **keys.arguments}
        arguments |= {f"out{k}": result for k, result in enumerate(results)}
        kernel(tiles, kernel.workers(tiles, 150 * rows * parts), arguments)
    return results


def normals(
    backend: str, keys: Keys, steps: Tensor, stream: Tensor | int, members: int, size: int, dtype: torch.dtype
) -> Tensor:
    """The standard normals of these steps, from one stream or one each: (steps, members, size)."""
    return walk(backend, keys, *_plain_draws(steps, stream, dtype), len(steps), members, size)[0]


def chances(backend: str, keys: Keys, steps: Tensor, stream: int, members: int, dtype: torch.dtype) -> Tensor:
    """A uniform and an exponential number, for the jumps and crossings of these steps: (steps, members, 2)."""
    return walk(backend, keys, *_plain_draws(steps, stream, dtype), len(steps), members, 2, by_chance=True)[0]


def _plain_draws(steps: Tensor, stream: Tensor | int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The tables for x <- z, with an output at each step."""
    count = len(steps)
    index = torch.stack([steps, torch.zeros_like(steps) + stream, torch.arange(count, device=steps.device)], 1)
    return index, torch.arange(2, dtype=dtype, device=steps.device).repeat(count, 1, 1)
