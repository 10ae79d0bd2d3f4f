"""Anthropic's API. Start with messages.py."""
