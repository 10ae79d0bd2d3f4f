"""This package tries generated models on this machine, for `doctor`. Start with checks.py."""
