"""This package renders Markdown while it streams. Start with stream.py."""
