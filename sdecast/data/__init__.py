"""Datasets: reading and labelling them, and simulating SQG turbulence."""
