"""CUDA graphs that are never stale: `graph` captures a function that `watch` has cleared, while `picture` holds."""
