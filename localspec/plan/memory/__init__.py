"""This package predicts how much memory a model takes, and where. Start with footprint.py."""
