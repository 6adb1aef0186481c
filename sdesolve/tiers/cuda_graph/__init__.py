"""Steps that are too large to fuse, replayed as CUDA graphs.

`replayed` captures the fused step for one solve. `scripted` runs a step and its gradient from a list of torch's
operations, whose graphs last from solve to solve.
"""
