"""Times each prepared tile, register limit and precision on a card, and prints the winners.

The winners belong in `TILES` (sdekernels/gpu/layout.py) and `MAX_REGISTERS` (sdekernels/gpu/launch.py). No solve ever
chooses by a timing. Each result goes to the log as it is found, so a run that is stopped keeps them.
"""

import argparse
import contextlib
import itertools
import json
import multiprocessing
import os
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch

import sdesolve
from sdekernels.gpu import launch, layout

from .gpu_count import ROWS
from .peers import torch_task
from .timing import finished, least
from .workloads import DT


class Variant(NamedTuple):
    lanes: int
    registers: int = launch.MAX_REGISTERS
    precision: str = "highest"  # torch's name: "high" allows plain TF32


class Row(NamedTuple):
    name: str
    gradient: bool
    variants: list[Variant]


TILES = [Variant(lanes) for lanes in (32, 64, 128, 256)]
PRODUCTS = [Variant(64), Variant(128), Variant(32), Variant(16), Variant(64, 168), Variant(64, precision="high")]
SWEEP = [
    Row("MLP", False, [*PRODUCTS, Variant(64, 128)]),
    Row("MLP", True, PRODUCTS),
    *(Row(name, False, TILES) for name in ("Lorenz", "Lorenz-96", "general noise", "time-dependent MLP")),
    Row("MLP 8-128-128-8", True, [Variant(64), Variant(32), Variant(64, precision="high")]),
]
MEMBERS, STEPS = (4096, 2**17), 200


@contextlib.contextmanager
def using(variant):
    tiles = {"f32": [layout.Tile(1024, variant.lanes, variant.lanes)]}
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision(variant.precision)
    try:
        with mock.patch.dict(layout.TILES, tiles), mock.patch.object(launch, "MAX_REGISTERS", variant.registers):
            yield
    finally:
        torch.set_float32_matmul_precision(before)


def seconds(row, variant, members, device="cuda", steps=STEPS):
    """The least time of a solve, or None if this card cannot run the variant."""
    workload = ROWS[row.name][0]
    sde, y0 = workload.sde(device), torch.tensor(workload.y0(members), device=device)
    options = {"dt": DT, "method": "euler", "backend": "triton", "tier": "trajectory"}
    with using(variant):
        try:
            solve = sdesolve.compile(sde, y0, [0, steps * DT], **options)  # `sdeint` would repeat the last variant
            task = finished(torch_task(lambda: solve(y0)[-1], sde, row.gradient))
            task()
        except ValueError as error:
            print(f"{row.name}, {variant}: {error}")
            return None
        return least(task, 0.1)


def winners(results):
    """A line for each row, ensemble size and precision: the fastest variant, and its lead over the next."""

    def group(result):
        return result["name"], result["gradient"], result["members"], result["precision"]

    timed = sorted((x for x in results if x["seconds"]), key=lambda x: (group(x), x["seconds"]))
    lines = [f"{'':32}  members  precision  lanes  registers        ms  the next"]
    for (name, gradient, members, precision), variants in itertools.groupby(timed, group):
        best, *others = variants
        title = f"{name}, gradient" if gradient else name
        lead = f"{others[0]['seconds'] / best['seconds']:9.2f}x" if others else ""
        choice = f"{best['lanes']:6} {best['registers']:10} {1e3 * best['seconds']:9.2f}"
        lines.append(f"{title:32} {members:8,} {precision:>10} {choice}{lead}")
    return "\n".join(lines)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("log", type=Path, help="a file for the results, one JSON object a line")
    log = parser.parse_args().log
    cases = [(row, variant) for row in SWEEP for variant in row.variants]
    # Compiling takes longer than timing, so a first pass on all cores fills Triton's cache.
    with multiprocessing.get_context("spawn").Pool(min(12, os.cpu_count())) as pool:
        pool.starmap(seconds, [(*case, 256) for case in cases], chunksize=1)
    results = []
    with log.open("w") as file:
        for (row, variant), members in itertools.product(cases, MEMBERS):
            result = {"name": row.name, "gradient": row.gradient, "members": members, **variant._asdict()}
            results.append(result | {"seconds": seconds(row, variant, members)})
            print(json.dumps(results[-1]), file=file, flush=True)
    print(winners(results))


if __name__ == "__main__":
    main()
