"""Ways of guessing the next tokens of the target, one to a file."""
