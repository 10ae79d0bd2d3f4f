"""This package is the page that `serve` answers / with. Start with document.py."""
