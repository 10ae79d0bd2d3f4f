"""The machine to plan for: this one, or one that the user describes."""
