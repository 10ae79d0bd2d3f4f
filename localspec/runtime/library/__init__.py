"""This package holds what llama.cpp has once in a process. Start with native.py."""
