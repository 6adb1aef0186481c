"""Runs a bare graph on each back end."""

import torch

from sdekernels.ir.program import Program
from sdekernels.programs.layout import MemberTile
from sdekernels.runtime import backends
from tests.support import device_of

NAMES = {torch.float32: "f32", torch.float64: "f64", torch.int64: "i64"}


def run(backend, function, *columns):
    """Apply a function of nodes, which returns a list of them, to equally long vectors of one dtype."""
    dtype, device = NAMES[columns[0].dtype], device_of(backend)
    program = Program(256 if backend == "triton" else backends.module(backend).lanes(dtype))
    results = []

    def body(number):
        tile = MemberTile(program, number, False)
        inputs = [program.load_rows(f"x{n}", dtype, tile.rows(1), 1) for n in range(len(columns))]
        for n, value in enumerate(function(*inputs)):
            results.append(torch.full_like(columns[0], 77, device=device))
            program.store_rows(f"y{n}", tile.rows(1), value.to(dtype))

    program.tiles(body)
    arguments = {f"x{n}": x.to(device) for n, x in enumerate(columns)} | {f"y{n}": y for n, y in enumerate(results)}
    count = len(columns[0])
    backends.module(backend).Kernel(program)(-(-count // program.lanes), 1, arguments | {"members": count})
    return [y.cpu() for y in results]
