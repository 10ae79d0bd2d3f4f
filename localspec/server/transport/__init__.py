"""This package holds the socket, and says who may use it. Start with listener.py."""
