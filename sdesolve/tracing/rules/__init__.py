"""How each torch operation acts on one member's share of its operands."""

from . import clamps, derivatives, elementwise, indexing, lookups, movement, pooled, products, reductions
from .table import RULES

__all__ = [
    "RULES",
    "clamps",
    "derivatives",
    "elementwise",
    "indexing",
    "lookups",
    "movement",
    "pooled",
    "products",
    "reductions",
]
