"""This package chooses a benchmark's prompts, and reports on it. Start with benchmark.py."""
