"""This package is the interactive chat. Start with loop.py."""
