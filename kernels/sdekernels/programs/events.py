"""The table that tells a kernel which steps to take."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from ..ir.graph import Node
from ..ir.program import Program

CLOCK = ("t", "dt", "sqrt_dt", "t1")
INDEX = ("step", "output", "given", "kept")


@dataclass(frozen=True)
class Events:
    """One row for each step.

    `clock` is (n, 4) in the state's dtype, with the columns of `CLOCK`. `index` is (n, 4) int64, with those of `INDEX`:

    - step: its number in the noise counter. Part k of the drawn noise comes from `stream + k`;
    - output: the row of its output, or -1;
    - given: the row of its noise in a given tensor, or -1 if it is drawn;
    - kept: 1 if the solve goes on from its result, or 0 for a side step.
    """

    clock: torch.Tensor
    index: torch.Tensor
    stream: int

    def column(self, name: str) -> torch.Tensor:
        return self.index[:, INDEX.index(name)]

    @property
    def arguments(self) -> dict[str, Any]:
        return {"clock": self.clock, "index": self.index, "stream": self.stream}


class Event:
    """One row of `Events`, as a kernel reads it."""

    def __init__(self, program: Program, row: Node) -> None:
        self.program, self.row, self.stream = program, row, program.integer("stream")
        self.step = self._index("step")
        self.output = self._index("output")
        self.given = self._index("given")
        self.kept = self._index("kept").ne(0)

    def _index(self, column: str) -> Node:
        return self.program.load("index", "i64", self.row * len(INDEX) + INDEX.index(column))

    def clock(self, dtype: str, column: int) -> Node:
        return self.program.load("clock", dtype, self.row * len(CLOCK) + column)
