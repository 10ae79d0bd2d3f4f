"""The commands that start, watch and stop servers."""
