"""This package knows every kind of drafter, and which ones a request gets.

Start with resolve.py. spec.py states what a kind must provide, and kinds has a module for each.
"""
