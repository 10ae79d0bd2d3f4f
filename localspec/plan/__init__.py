"""This package decides what to load, and with which settings, so that it fits the machine.

Start with prepare.py, which makes a `LoadPlan`. planner.py predicts its memory and its speed.
"""
