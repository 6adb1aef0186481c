"""The networks and the SDE that they define."""
