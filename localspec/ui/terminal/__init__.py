"""This package owns the consoles, the keyboard and progress bars. Start with console.py."""
