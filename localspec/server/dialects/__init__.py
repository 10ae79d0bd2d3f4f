"""This package parses the requests and writes the replies of each API. Start with options.py."""
