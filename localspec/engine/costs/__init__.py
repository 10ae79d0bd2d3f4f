"""This package measures and predicts the time of a step. Start with cost_model.py."""
