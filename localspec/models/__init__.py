"""From a MODEL argument to checked GGUF files on disk."""
