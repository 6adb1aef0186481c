"""Settings, and the plain values that people type: numbers, choices, dates and durations."""
