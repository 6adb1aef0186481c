"""The GPU back end: each program is printed as a Triton kernel."""
