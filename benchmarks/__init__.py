"""The methods of the figures in docs/. Run each from the root, as `python -m benchmarks.NAME`."""
