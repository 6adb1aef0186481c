"""What every compiled kernel needs: a back end, the disk cache, and a check on first use."""
