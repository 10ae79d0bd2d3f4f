"""Ollama's API. Start with bodies.py."""
