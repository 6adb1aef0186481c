"""SDEs as users state them, and as the solver and matching see them."""
