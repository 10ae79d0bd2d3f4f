"""These routes let `localspec chat` use a server's model as its own. Start with routes.py."""
