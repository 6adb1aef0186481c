"""The table that tells a kernel which steps to take."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from ..ir.graph import Node
from ..ir.program import Program

CLOCK = ("t", "dt", "sqrt_dt", "t1")


@dataclass(frozen=True)
class Events:
    """One row for each step.

    `clock` is (n, 4) in the state's dtype, with the columns of `CLOCK`. `index` is (n, 4) int64: the step's number in
    the noise counter; the row of its output, or -1; the row of its noise in a given tensor, or -1 if it is drawn; and
    1 if the solve goes on from its result, or 0 for a side step. Part k of the drawn noise comes from `stream + k`.
    """

    clock: torch.Tensor
    index: torch.Tensor
    stream: int

    @property
    def arguments(self) -> dict[str, Any]:
        return {"clock": self.clock, "index": self.index, "stream": self.stream}


class Event:
    """One row of `Events`, as a kernel reads it."""

    def __init__(self, program: Program, row: Node) -> None:
        self.program, self.row, self.stream = program, row, program.integer("stream")
        self.step, self.output, self.given, kept = (program.load("index", "i64", row * 4 + k) for k in range(4))
        self.kept = kept.ne(0)

    def clock(self, dtype: str, column: int) -> Node:
        return self.program.load("clock", dtype, self.row * len(CLOCK) + column)
