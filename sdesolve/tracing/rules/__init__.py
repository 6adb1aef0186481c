"""How each torch operation acts on one member's share of its operands."""

from . import elementwise, movement, products, reductions
from .table import RULES

__all__ = ["RULES", "elementwise", "movement", "products", "reductions"]
