"""From a user's PyTorch functions to a graph: record one call of each, then translate the record."""
