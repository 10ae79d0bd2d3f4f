"""This package turns flags into calls of the packages below it. Start with app.py."""
