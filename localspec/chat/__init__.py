"""This package turns messages into tokens, and tokens into a reply. Start with session.py."""
