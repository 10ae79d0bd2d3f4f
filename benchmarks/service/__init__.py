"""Benchmarks of a server that is left running."""
