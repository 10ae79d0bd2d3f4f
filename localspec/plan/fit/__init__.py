"""This package holds the answers of `localspec fit`. Start with comparison.py."""
