"""Ways of using localspec as a user or a program would."""
