"""Cutting an array into equal boxes: the batches that are solved together, and the chunks that are stored."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

Box = tuple[slice, ...]


@dataclass(frozen=True)
class Tiling:
    """The boxes of size `tile` that cover `shape`, numbered with the last axis fastest. Those at the ends are cut."""

    shape: tuple[int, ...]
    tile: tuple[int, ...]

    @classmethod
    def of(cls, shape: Sequence[int], most: int) -> "Tiling":
        """Boxes of at most `most` entries and nearly one size. An axis is cut only if all before it are cut fully."""
        tile: list[int] = []
        for length in reversed(shape):
            tile.insert(0, math.ceil(length / math.ceil(length / max(1, most))))
            most //= length
        return cls(tuple(shape), tuple(tile))

    @property
    def counts(self) -> tuple[int, ...]:
        return tuple(math.ceil(length / size) for length, size in zip(self.shape, self.tile, strict=True))

    def __len__(self) -> int:
        return math.prod(self.counts)

    def __getitem__(self, index: int) -> Box:
        axes = zip(map(int, np.unravel_index(index, self.counts)), self.tile, self.shape, strict=True)
        return tuple(slice(place * size, min((place + 1) * size, length)) for place, size, length in axes)

    def __iter__(self) -> Iterator[Box]:
        return (self[index] for index in range(len(self)))


def sizes(box: Box) -> tuple[int, ...]:
    return tuple(axis.stop - axis.start for axis in box)


def indices(axis: slice) -> range:
    return range(axis.start, axis.stop)
