"""From a user's seed to Philox keys and streams.

The counter is (member, step, block of four components, stream). In the stream word, bits 0 and 1 are the part (the
increment, the space-time area, the Levy area, and the chances of crossings and jumps), bit 2 is set when time runs
backwards, and the rest numbers the intervals, or the jumps, within a step. The start time is mixed into the key, so
that solves from different starts share nothing.
"""

from __future__ import annotations

import operator
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from sdekernels import MAX_SIZE, Keys, backend_for

type Seed = int | Sequence[int] | np.ndarray | torch.Tensor | None

BACKWARDS, SIDE = 4, 8
COUNTER_LIMIT = 1 << 32
_MASK = (1 << 64) - 1


def _integer(value: Any) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"seed must be an integer, one integer for each member, or None, not {value!r}.") from None
    if not -(1 << 63) <= number <= _MASK:
        raise ValueError(f"seed must fit in 64 bits, but it is {number}.")
    return number & _MASK


def resolve(seed: Seed, members: int) -> int | np.ndarray:
    """One unsigned 64-bit seed, or an array with one for each member. None draws from torch's generator."""
    if seed is None:
        return int(torch.randint((1 << 63) - 1, (), device="cpu"))
    if isinstance(seed, torch.Tensor):
        seed = seed.detach().cpu().numpy()
    if isinstance(seed, Sequence) and not isinstance(seed, str):
        seed = np.array([_integer(x) for x in seed], np.uint64)
    if not isinstance(seed, np.ndarray) or not seed.ndim:
        return _integer(seed)
    if seed.dtype.kind not in "iu":
        raise TypeError(f"seed must hold integers, not {seed.dtype}.")
    if seed.shape != (members,):
        raise ValueError(f"seed has shape {seed.shape}, but {members} members need one integer, or {members} of them.")
    return seed.astype(np.uint64)


def scramble(bits: Any) -> Any:
    """A bijection of 64-bit words that keeps zero (SplitMix64's finaliser), for an int or a uint64 array."""
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 & _MASK
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB & _MASK
    return bits ^ bits >> 31


def time_bits(t: float) -> int:
    return int.from_bytes(struct.pack("<d", t + 0.0), "little")  # adding zero turns -0.0 into 0.0


def make_keys(seed: int | np.ndarray, salt: Any, first_member: int, device: torch.device, paired: bool = False) -> Keys:
    """The keys for a seed from `resolve`. `salt` is 64 bits, such as those of the start time."""
    key = seed ^ scramble(salt)
    if isinstance(key, np.ndarray):
        return Keys(torch.tensor(key.view(np.int64), device=device))
    signed = key - (1 << 64) if key >> 63 else key
    return Keys(signed, first_member, paired)


def seeds_by_start(seed: int | np.ndarray, starts: np.ndarray, first_member: int) -> np.ndarray:
    """A seed for each member, from its own seed or its number, and from its own start time."""
    salts = scramble((starts + 0.0).view(np.uint64))
    if isinstance(seed, int):
        salts ^= np.arange(first_member, first_member + len(starts), dtype=np.uint64)
    return seed ^ scramble(salts)


def check_counter(first_member: int, members: int, size: int) -> None:
    """Refuse what the counter cannot number."""
    if not 0 <= operator.index(first_member) <= COUNTER_LIMIT - members:
        raise ValueError(f"Members are numbered from 0 to 2^32 - 1, but first_member is {first_member}, of {members}.")
    if size > MAX_SIZE:
        raise ValueError(f"A member may have up to 2^30 elements, but this one has {size:,}.")


def noise_place(device: torch.device, backend: str | None = None) -> tuple[str, torch.device]:
    """The back end and device that draw the noise for a device. One with no kernels gets it from the CPU."""
    backend = backend or backend_for(device)
    return (backend, device) if backend else ("numba", torch.device("cpu"))
