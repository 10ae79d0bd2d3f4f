"""This package draws everything that the terminal shows. Start with live/reply_view.py."""
