"""A run has three stages. Read generate.py, optimize.py and evaluate.py in that order."""
