"""A head scores only a subset of a large vocabulary, since its output layer is most of its step.

`choice` picks the tokens, `tables` copies their rows, and `graph` puts those into the head's graph.
"""
