"""A model's KV cache as a copy and as a file. Start with `model_cache.py`."""
