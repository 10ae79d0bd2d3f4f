"""This package measures whether speculation pays. Start with benchmark.py."""
