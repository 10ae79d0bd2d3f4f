"""Tokens per second: estimated from published figures, or measured here."""
