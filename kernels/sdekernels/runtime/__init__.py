"""What every compiled kernel needs: a back end, and a check on first use."""
