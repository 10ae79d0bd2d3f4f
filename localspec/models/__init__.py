"""This package turns a MODEL argument into checked GGUF files on disk.

Start with resolve.py. info.py describes a model to the planner, with or without its files.
"""
