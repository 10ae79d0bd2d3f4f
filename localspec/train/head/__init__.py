"""This package sizes, initializes, runs and exports the head. Start with network.py."""
