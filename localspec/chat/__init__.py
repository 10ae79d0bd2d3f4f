"""This package is the terminal chat's state: its turns and its saving. Start with chat.py."""
