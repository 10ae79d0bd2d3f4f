"""Speculative decoding for local GGUF models: the same answer, sooner."""

__version__ = "0.3.0.dev0"
