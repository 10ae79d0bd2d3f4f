"""This package turns a request into tokens, and tokens into a reply. Start with processor.py."""
