"""Flag values as people type them. Each reader also takes its own result, which jsonargparse checks again."""

from argparse import ArgumentTypeError
from decimal import Decimal, InvalidOperation
from typing import Any

_TRUTHS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def _refusal(value: Any, needed: str) -> ArgumentTypeError:
    return ArgumentTypeError(f"{value!r} is not {needed}.")


def text(value: Any) -> str:
    return str(value)


def whole(value: Any) -> int:
    """Also 1e4 and 3.0."""
    try:
        exact = Decimal(str(value))
        if exact.adjusted() < 100 and exact == exact.to_integral_value():
            return int(exact)
    except (InvalidOperation, OverflowError):
        pass
    raise _refusal(value, "a whole number")


def number(value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError):
        raise _refusal(value, "a number such as 0.001 or 1e-3") from None


def truth(value: Any) -> bool:
    if str(value).lower() not in _TRUTHS:
        raise _refusal(value, "true or false")
    return _TRUTHS[str(value).lower()]


def wholes(value: Any) -> list[int]:
    """32,64 or [32, 64] or (32 64)."""
    if isinstance(value, str):
        value = value.strip(" []()").replace(",", " ").split()
    return [whole(entry) for entry in value]


def whole_or_wholes(value: Any) -> int | list[int]:
    if isinstance(value, list) or set(str(value)) & set("[(,"):
        return wholes(value)
    return whole(value)


def thresholds(flag: str, texts: list[str] | None) -> dict[str, list[float]]:
    """The numbers for each variable, from texts such as t2m=300,305."""
    found: dict[str, list[float]] = {}
    for entry in texts or ():
        name, _, numbers = entry.rpartition("=")
        try:
            if not name:
                raise ValueError
            found.setdefault(name.strip(), []).extend(map(float, numbers.split(",")))
        except ValueError:
            raise ValueError(f"{flag} is {entry!r}, but must be a variable and numbers, as in t2m=300,305.") from None
    return found
