"""Solves whose steps are not on one fixed grid: adaptive ones, and those where members have times of their own."""
