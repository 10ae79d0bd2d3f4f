"""This package serves HTTP on one thread and runs the engine on another. Start with app.py."""
