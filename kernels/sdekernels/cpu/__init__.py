"""The CPU back end: Numba compiles each program, with explicit vectors across lanes."""
