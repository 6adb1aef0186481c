"""Units as files spell them, and the conversions between those of weather fields."""

import re
from collections import Counter

GRAVITY = 9.80665  # m/s2, by which geopotential height is defined

_SPELLINGS = {
    "K": r"kelvins?|deg(rees?)?[ _]?k(elvin)?",
    "degC": r"°?c|celsius|deg(rees?)?[ _]?c(elsius)?",
    "degF": r"°f|fahrenheit|deg(rees?)?[ _]?f(ahrenheit)?",
    "Pa": r"pascals?",
    "hPa": r"mb|mbar|millibars?|hectopascals?",
    "m": r"gpm|met(er|re)s?",
    "m2 s-2": r"j ?(/ ?kg|kg(\*\*|\^)?-1)",
    "kt": r"kts|knots?",
    "1": r"\(0 ?- ?1\)|fraction",
    "%": r"percent",
}
# Each kind maps its units to the (scale, offset) that lead to its first.
_KINDS: list[dict[str, tuple[float, float]]] = [
    {"K": (1, 0), "degC": (1, 273.15), "degF": (5 / 9, 459.67 * 5 / 9)},
    {"Pa": (1, 0), "hPa": (100, 0), "kPa": (1000, 0)},
    {"m": (1, 0), "mm": (1e-3, 0), "cm": (1e-2, 0), "dam": (10, 0), "km": (1000, 0)},
    {"m s-1": (1, 0), "km h-1": (1 / 3.6, 0), "kt": (1852 / 3600, 0)},
    {"1": (1, 0), "%": (1e-2, 0), "g kg-1": (1e-3, 0)},
]
_GEOPOTENTIAL: dict[str, tuple[float, float]] = {"m2 s-2": (1, 0), "m": (GRAVITY, 0), "dam": (10 * GRAVITY, 0)}


def _powers(units: str) -> Counter[str]:
    units = units.strip().replace("²", "2")
    units = next((usual for usual, others in _SPELLINGS.items() if re.fullmatch(others, units.lower())), units)
    powers: Counter[str] = Counter()
    for divide, name, power in re.findall(r"(/?)\s*([^\s\d/*^.+-]+)(?:\*\*|\^)?(-?\d+)?", units):
        powers[name] += int(power or 1) * (-1 if divide else 1)
    if scale := re.match(r"[\d.][\d.e*^+-]*", units):
        powers[scale[0]] += scale[0] != "1"
    return powers


def same_units(first: str, second: str) -> bool:
    """Whether two spellings, such as m**2 s**-2 and m2/s2, are one unit. An unstated unit matches any."""
    return not first or not second or _powers(first) == _powers(second)


def conversion(name: str, source: str, target: str, geopotential: bool = False) -> tuple[float, float]:
    """The scale and offset that take the field `name` from one unit to another. A `geopotential` may be a height."""
    if same_units(source, target):
        return 1.0, 0.0
    for kind in [_GEOPOTENTIAL] if geopotential else _KINDS:
        ends = [line for units in (source, target) for known, line in kind.items() if same_units(units, known)]
        if len(ends) == 2:
            (scale, offset), (target_scale, target_offset) = ends
            return scale / target_scale, (offset - target_offset) / target_scale
    raise ValueError(f"{name!r} is in {source!r}, but {target!r} is needed, and no conversion is known. Convert it.")
