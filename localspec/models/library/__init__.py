"""This package knows which models and heads are on this machine. Start with installed.py."""
