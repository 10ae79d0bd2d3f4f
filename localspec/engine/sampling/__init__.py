"""This package picks each token from its logits. Start with sampler.py."""
