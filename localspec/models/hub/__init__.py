"""This package lists and downloads files on the Hugging Face Hub. Start with repository.py."""
