"""Compiled kernels for stochastic recurrences: one small graph, printed for Numba on the CPU and Triton on a GPU."""
