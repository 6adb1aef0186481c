from tests.solve.cpu_graphs import card

__all__ = ["card"]
