"""Training by SDE Matching."""
