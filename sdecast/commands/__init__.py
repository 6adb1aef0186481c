"""The five commands, and what they share. Importing one loads neither torch nor xarray."""
