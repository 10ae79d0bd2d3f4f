"""This package turns files into prompts, and cached replies into batches. Start with split.py."""
