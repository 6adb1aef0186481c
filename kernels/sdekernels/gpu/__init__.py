"""The GPU back end: each program is printed as a Triton kernel.

`layout` decides how each value is held, `emit` prints the program, and `launch` compiles and runs it. The emitter's
parts are `source` (lines and scopes), `blocks`, `pointwise`, `values`, `memory`, `products` and `sums`.
"""
