"""Tests and benchmarks share these models, machines and helpers. This package imports neither."""
