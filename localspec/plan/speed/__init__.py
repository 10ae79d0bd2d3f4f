"""This package estimates tokens per second, or recalls measured ones. Start with plain.py."""
