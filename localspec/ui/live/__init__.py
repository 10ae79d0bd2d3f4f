"""This package shows replies and the meter while they change. Start with reply_view.py."""
