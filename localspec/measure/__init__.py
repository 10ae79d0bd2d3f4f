"""This package times ways of decoding, for `bench` and `train`. Start with runner.py."""
