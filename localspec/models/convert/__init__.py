"""This package converts safetensors checkpoints to GGUF. Start with llama.py."""
