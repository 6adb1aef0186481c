"""Training: SDE Matching, then CRPS through the solver, then the choice of a solver and the noise's calibration."""
