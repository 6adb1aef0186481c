"""The CPU back end: Numba compiles each program or layer, with explicit vectors."""
