"""This package holds the training loop, its loss and its optimizer. Start with trainer.py."""
