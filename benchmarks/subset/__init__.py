"""What a head gains by scoring a subset of the vocabulary, and what it misses."""
