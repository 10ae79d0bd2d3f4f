"""Answering a file of prompts. Start with `run.py`."""
