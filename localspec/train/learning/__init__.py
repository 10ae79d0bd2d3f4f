"""--learn: training a head while a server or a chat is idle. Start with `learner.py`."""
