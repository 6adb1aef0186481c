"""Forecasts: solving the members, and getting them into memory or onto disk."""
