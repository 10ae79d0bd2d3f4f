"""This package decides what one sequence drafts at each step.

Start with objective.py, which states what is maximised, and then read adaptive.py. drafter.py and
policy.py hold the two interfaces.
"""
