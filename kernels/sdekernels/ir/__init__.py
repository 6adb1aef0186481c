"""What a kernel computes: expression graphs, their derivatives, and the loops around them."""
