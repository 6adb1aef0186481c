"""Counter-based noise: seeds, per-step draws, Wiener paths and Brownian objects."""
