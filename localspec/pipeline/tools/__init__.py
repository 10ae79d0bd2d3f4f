"""This package writes and parses the tool calls of each model family. Start with base.py."""
