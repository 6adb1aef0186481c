"""What the lanes of a tile stand for, and whose noise they draw."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from ..ir.graph import Node, at_most, const, iota, where
from ..ir.philox import chances, normals
from ..ir.program import Program, Rows

MAX_SIZE = 1 << 30
"""Most elements in one member: offsets within a tile are 32-bit."""


@dataclass(frozen=True)
class Keys:
    """Philox keys, as signed 64-bit numbers: one for all members, which are numbered from `first_member`, or one each.

    A member with a key of its own is member 0 of that key. If `paired`, member 2k + 1 has minus the noise of member 2k.
    """

    key: int | torch.Tensor
    first_member: int = 0
    paired: bool = False

    @functools.cached_property
    def keying(self) -> str:
        """What a kernel is specialised to: "each", "paired" or "one"."""
        if isinstance(self.key, torch.Tensor):
            return "each"
        return "paired" if self.paired else "one"

    @functools.cached_property
    def arguments(self) -> dict[str, Any]:
        return {"keys" if self.keying == "each" else "key": self.key, "first_member": self.first_member}


class _Tile:
    """`member` is each lane's member, counted from `first`."""

    def __init__(self, program: Program, first: Node, member: Node, live: Node, keying: str) -> None:
        self.program, self.keying = program, keying
        self.per_member = Rows(first, member, live)

    def _draw(self, step: Node, block: Node, stream: Node, width: int, dtype: str) -> Node:
        key, member = self.identity()
        if self.keying != "paired":
            return normals(key, member, step, block, stream, width, dtype)
        odd = member & 1
        drawn = normals(key, member - odd, step, block, stream, width, dtype)
        return where(odd.ne(0), -drawn, drawn)

    def chances(self, step: Node, stream: Node, dtype: str) -> Node:
        """A uniform and an exponential number for each member. A pair of members has the same ones."""
        key, member = self.identity()
        if self.keying == "paired":
            member = member - (member & 1)
        return chances(key, member, step, stream, dtype)

    def identity(self) -> tuple[Node, Node]:
        """Each lane's key and member number."""
        if self.keying == "each":
            return self.program.load_rows("keys", "i64", self.per_member, 1), const(0, "u32")
        first = self.program.integer("first_member") + self.per_member.base
        return self.program.integer("key"), first.to("u32") + self.per_member.offset.to("u32")


class MemberTile(_Tile):
    """A lane is a member. Lanes past the last member repeat it, so that they compute nothing worse than it does."""

    def __init__(self, program: Program, tile: Node, keying: str) -> None:
        self.members = program.integer("members")
        first = tile * program.lanes
        count = at_most(self.members - first, program.lanes).to("i32")
        self.live = program.lane < count
        super().__init__(program, first, at_most(program.lane, count - 1), const(True, "bool"), keying)

    def rows(self, width: int, page: Node | int = 0, repeat: bool = False) -> Rows:
        """The lanes' rows in a buffer of shape (pages, members, width)."""
        rows = self.per_member
        valid = rows.valid if repeat else self.live
        return Rows((self.members * page + rows.base) * width, rows.offset * width, valid)

    def normals(self, step: Node, stream: Node, width: int, dtype: str) -> Node:
        return self._draw(step, iota(-(-width // 4), "u32"), stream, width, dtype)


class Runs(NamedTuple):
    """How a member's elements split into runs of `length`, each of which takes one Philox block."""

    length: int
    single: bool  # one run is the whole member
    whole: bool  # no member ends in a short run


@functools.lru_cache(256)
def split_field(members: int, size: int, lanes: int) -> tuple[Runs, int, dict[str, int]]:
    """The variant, the tile count and the integer arguments of a kernel over `FieldTile`s."""
    length, blocks = min(size, 4), -(-size // 4)
    arguments = {"size": size, "blocks": blocks, "runs": members * blocks, "members": members}
    arguments["inverse"] = -(-(1 << 20) // blocks) if blocks < lanes else 0
    return Runs(length, blocks == 1, size % length == 0), -(-members * blocks // lanes), arguments


class FieldTile(_Tile):
    """A lane is a run of up to four consecutive elements of a (members, size) field."""

    def __init__(self, program: Program, tile: Node, keying: str, runs: Runs) -> None:
        assert program.lanes <= 512, "the division below is exact only so far"
        self.runs, lane = runs, program.lane
        start, blocks, size = tile * program.lanes, program.integer("blocks"), program.integer("size")
        live = lane < at_most(program.integer("runs") - start, program.lanes).to("i32")
        if runs.single:
            first, member, self.block = start, lane, const(0, "i32")
        else:
            first = start // blocks
            ahead, blocks = (start - first * blocks).to("i32") + lane, blocks.to("i32")
            # Vectors have no integer division. A tile spans two long members, or many short ones.
            short = (ahead * program.integer("inverse").to("i32")) >> 20
            member = where(blocks < program.lanes, short, (ahead >= blocks).to("i32"))
            self.block = ahead - member * blocks
        if runs.whole:
            self.rows = Rows(start * runs.length, lane * runs.length, live)
            self.page = program.integer("runs") * runs.length
        else:
            valid = where(live, at_most(size.to("i32") - self.block * 4, 4), 0)
            self.rows = Rows(first * size, member * size.to("i32") + self.block * 4, valid)
            self.page = program.integer("members") * size
        super().__init__(program, first, member, live, keying)

    def load(self, buffer: str, dtype: str, kind: str) -> Node:
        """From a "full" field, or one that is "shared" by members, has one number a "member", or is a "scalar"."""
        program, length = self.program, self.runs.length
        if kind == "scalar" or (kind == "shared" and self.runs.single):
            return program.load(buffer, dtype, 0, 1 if kind == "scalar" else length)
        if kind == "member":
            return program.load_rows(buffer, dtype, self.per_member, 1)
        rows = self.rows if kind == "full" else Rows(const(0, "i64"), self.block * 4, self.rows.valid)
        return program.load_rows(buffer, dtype, rows, length)

    def normals(self, step: Node, stream: Node, dtype: str) -> Node:
        return self._draw(step, self.block, stream, self.runs.length, dtype)
