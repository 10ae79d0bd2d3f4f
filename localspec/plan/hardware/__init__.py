"""This package detects this machine, or builds one from flags. Start with machine.py."""
