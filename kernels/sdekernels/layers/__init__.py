"""CPU kernels for the layers of drifts on two-dimensional grids, in float32."""
