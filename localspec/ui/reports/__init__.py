"""Each module prints the result of the command that it is named after. Start with bench.py."""
