"""Which of a field's numbers are values: the range that it can take, and the numbers that only mark a hole."""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr

from .names import description, quantity_of, units_of
from .units import scale_and_offset

HUGE = 1e30  # NetCDF's mark for what was never written is 9.97e36.
# Numbers that programs write for a hole, often without saying so. One counts only where it lies far from the rest.
_NINES = [float("9" * whole + "." + "9" * places) for whole in range(2, 10) for places in range(4)]
MARKS = np.array(
    [*(-mark for mark in _NINES), *(mark for mark in _NINES if mark > 9000)]
    + [sign * mark for mark in (8888, 32767, 32768, 65535, 9.99e8, 1e10, 1e15, 1e20) for sign in (1, -1)],
    np.float32,
)
_NEVER_WRITTEN = {"int16": -32767, "int32": -2147483647, "uint16": 65535}

_FRACTIONS = r"area_fraction|cloud.cover|ice.(cover|concentration)|albedo|^(tcc|lcc|mcc|hcc|clt|siconc|sic|ci)\b"
_AMOUNTS = (
    r"precipitat|rainfall|snowfall|humidity|mixing.ratio|concentration|(mass|mole|volume).fraction|content|thickness"
    r"|snow.depth|wind.speed|optical.depth|^(tp|pr|cp|sf|prate|precip|rain|tcwv|cape)\b"
)
_SIGNED = r"anom|tendency|change|difference|divergence|flux.of|\blog|minus"


def valid_range(field: xr.DataArray) -> tuple[float, float]:
    """The range that the field's attributes declare, in its unpacked values. An open end is infinite."""
    declared = np.ravel(field.attrs.get("valid_range", []))
    ends = declared if len(declared) == 2 else [field.attrs.get("valid_min"), field.attrs.get("valid_max")]
    low, high = _unpacked(ends[0], field, -np.inf), _unpacked(ends[1], field, np.inf)
    return (low, high) if low < high else (-np.inf, np.inf)


def _unpacked(end: Any, field: xr.DataArray, default: float) -> float:
    """CF gives the range of packed data in their packed numbers and type."""
    dtype, encoding = np.asarray(end).dtype, field.encoding
    if dtype.kind in "iu" and dtype == encoding.get("dtype"):
        return float(end) * encoding.get("scale_factor", 1) + encoding.get("add_offset", 0)
    packing_is_lost = dtype.kind in "iu" and dtype.itemsize <= 2 and "dtype" not in encoding
    return float(end) if dtype.kind in "iuf" and not packing_is_lost else default


def range_attrs(field: xr.DataArray) -> dict[str, Any]:
    """Attributes that declare the field's valid range once it is unpacked."""
    ends = zip(("valid_min", "valid_max"), valid_range(field), strict=True)
    return {name: end for name, end in ends if np.isfinite(end)}


def natural_range(field: xr.DataArray) -> tuple[float, float]:
    """The range that the field declares, within that of its kind: no amount is negative, and no fraction over 1."""
    (low, high), says, units = valid_range(field), description(field), units_of(field)
    if re.search(_SIGNED, says):
        return low, high
    fraction = re.search(_FRACTIONS, says) or re.fullmatch(r"\(?0 ?- ?1\)?", units)
    if fraction and (line := scale_and_offset("1", units)):
        high = min(high, line[0])
    if fraction or re.search(_AMOUNTS, says) or quantity_of(field)[0] in ("q", "r"):
        low = max(low, 0.0)
    return low, high


@dataclass(frozen=True)
class Holes:
    """What marks a hole in one field, besides the fill value that xarray has decoded."""

    low: float
    high: float
    marks: np.ndarray

    @classmethod
    def of(cls, field: xr.DataArray) -> "Holes":
        (low, high), encoding = valid_range(field), field.encoding
        scale, offset = encoding.get("scale_factor", 1), encoding.get("add_offset", 0)
        # A dataset that was opened without decoding still has its fill value among its attributes.
        marks = [mark for key in ("_FillValue", "missing_value") for mark in np.ravel(field.attrs.get(key, []))]
        if "_FillValue" not in encoding and (never := _NEVER_WRITTEN.get(str(encoding.get("dtype")))):
            marks.append(never * scale + offset)
        rounding = 1e-6 * max((abs(end) for end in (low, high) if np.isfinite(end)), default=0)
        slack = rounding + (abs(scale) / 2 if "scale_factor" in encoding else 0)
        return cls(max(low - slack, -HUGE), min(high + slack, HUGE), np.array([*MARKS, *marks], np.float32))

    def blank(self, values: np.ndarray, axes: tuple[int, ...] = (-2, -1)) -> np.ndarray:
        """`values`, whose grid lies along `axes`, with NaN in their holes. They are copied only if they have some."""
        ends = np.stack([np.fmin.reduce(values, axes), np.fmax.reduce(values, axes)])
        if not ((ends < self.low) | (ends > self.high) | self._marked(ends)).any():
            return values
        values = np.where((values < self.low) | (values > self.high), np.nan, values)
        marked = self._marked(values)
        rest = np.where(marked, np.nan, values)
        low, high = np.fmin.reduce(rest, axes, keepdims=True), np.fmax.reduce(rest, axes, keepdims=True)
        near = (2 * low - high <= values) & (values <= 2 * high - low)
        return np.where(marked & ~near, np.nan, values)

    def _marked(self, values: np.ndarray) -> np.ndarray:
        with np.errstate(over="ignore"):
            return np.isin(values.astype(np.float32), self.marks)
