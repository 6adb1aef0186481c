"""The simulator of surface quasi-geostrophic turbulence."""
