"""This package keeps conversations on disk. Start with saved.py."""
