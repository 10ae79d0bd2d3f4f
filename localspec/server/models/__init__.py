"""This package knows which models a request may name, and loads them. Start with pool.py."""
