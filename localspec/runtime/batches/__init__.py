"""This package holds what goes into one call of llama.cpp, and what comes out of it."""
