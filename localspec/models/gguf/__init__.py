"""This package reads, checks and writes GGUF files. Start with header.py and model.py."""
