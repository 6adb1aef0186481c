"""Units, read by UDUNITS, and the few spellings and conversions of weather files that it lacks."""

import functools
import math
import re

import cf_units

GRAVITY = 9.80665  # m/s2, by which geopotential height is defined
WATER_DENSITY = 1000.0  # kg/m3, by which a depth of rain is a mass

# To UDUNITS these mean nothing, or something else: mb is a millibarn, and C a coulomb.
_SPELLINGS = {
    "K": r"deg(rees?)? ?k(elvin)?",
    "degC": r"°? ?c|deg(rees?)?\.? ?c(elsius)?",
    "degF": r"°? ?f|deg(rees?)?\.? ?f(ahrenheit)?",
    "hPa": r"mb|hpa",
    "m": r"gpm|m of water( equivalent)?",
    "1": r"\(?0 ?- ?1\)?|fraction|proportion|dimensionless",
}


@functools.cache
def _unit(text: str) -> cf_units.Unit | None:
    text = next((usual for usual, others in _SPELLINGS.items() if re.fullmatch(others, text.lower())), text)
    try:
        with cf_units.suppress_errors():
            unit = cf_units.Unit(text)
    except ValueError:
        return None
    return unit if unit.is_udunits() and not unit.is_time_reference() else None


@functools.cache
def scale_and_offset(source: str, target: str) -> tuple[float, float] | None:
    """The line that takes values from one unit to another, or None if there is none."""
    source, target = source.strip(), target.strip()
    if source == target:
        return 1.0, 0.0
    old, new = _unit(source), _unit(target)
    if old is None or new is None or not old.is_convertible(new) or _mixes_moles_and_mass(source, target):
        return None
    offset, one, two = (old.convert(float(value), new) for value in range(3))
    if not math.isfinite(offset) or not math.isclose(two - one, one - offset):  # UDUNITS also takes s to Hz.
        return None
    if math.isclose(one - offset, 1) and abs(offset) < 1e-9:
        return 1.0, 0.0
    return one - offset, offset


def _mixes_moles_and_mass(*units: str) -> bool:
    """Ratios by volume and by mass are both plain numbers, but differ by a molar mass."""
    by_volume = [bool(re.search(r"mol|pp[mbt]v", text)) for text in units]
    by_mass = [bool(re.search(r"\b[kmu]?g\b", text)) for text in units]
    return any(by_volume) and not all(by_volume) and any(by_mass)


def same_units(first: str, second: str) -> bool:
    """Whether two spellings, such as m**2 s**-2 and m2/s2, are one unit. An unstated unit matches any."""
    return not first or not second or scale_and_offset(first, second) == (1, 0)


def conversion(name: str, source: str, target: str, kind: str = "") -> tuple[float, float]:
    """The scale and offset that take the field `name` from one unit to another.

    A field of the `kind` "geopotential" may be given as a height, and one of "water" as a depth.
    """
    if not source or not target:
        return 1.0, 0.0
    sources = [source]
    constant = {"geopotential": f"{GRAVITY} m s-2", "water": f"{WATER_DENSITY} kg m-3"}.get(kind)
    if constant and (unit := _unit(source.strip())):
        sources += [f"({unit.definition}) ({constant})", f"({unit.definition}) / ({constant})"]
    for each in sources:
        if line := scale_and_offset(each, target):
            return line
    raise ValueError(f"{name!r} is in {source!r}, but {target!r} is needed, and no conversion is known. Convert it.")
