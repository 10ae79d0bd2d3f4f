"""`localspec batch` against the same through one slot."""
