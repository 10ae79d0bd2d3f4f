"""This package reaches an LLM in a server's process. Start with wire.py."""
