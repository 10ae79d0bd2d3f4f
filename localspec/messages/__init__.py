"""This package defines messages and conversations, and the files that keep them."""
