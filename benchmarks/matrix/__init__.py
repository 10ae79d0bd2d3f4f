"""The benchmark matrix: models, weight types, caches, depths and temperatures."""
