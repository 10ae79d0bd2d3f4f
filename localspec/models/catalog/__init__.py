"""This package parses references, and holds the models known by name. Start with entries.py."""
