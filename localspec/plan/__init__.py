"""What to load, and with which settings."""
