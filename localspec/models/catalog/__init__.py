"""This package holds the models that are known by name. Start with entries.py."""
