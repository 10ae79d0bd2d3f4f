"""--learn: training a head in rounds, while its target is idle. Start with `learner.py`."""
