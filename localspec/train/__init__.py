"""This package trains an EAGLE head on the replies of its target. Start with run.py."""
