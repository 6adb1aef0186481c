"""From a request to its outputs: the problem, its grid and noise, and the loops that advance it."""
