"""Conversations over the engine: templates, history and reasoning."""
