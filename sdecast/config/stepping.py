"""How a forecast is solved."""

from dataclasses import dataclass

EVALUATIONS = {"euler": 1, "shark": 2, "rk4": 4}
"""The schemes that a forecast may use, and how often each calls the drift in a step."""


@dataclass(frozen=True)
class Stepping:
    """A scheme of sdesolve's, and its step in hours."""

    method: str
    hours: float

    def evaluations(self, lead_hours: float) -> float:
        """How often one member's forecast to this lead calls the drift."""
        return EVALUATIONS[self.method] * lead_hours / self.hours
