"""This package keeps files in the home folder, and reads text from users. Start with files.py."""
