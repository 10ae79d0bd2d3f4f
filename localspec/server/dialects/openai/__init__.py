"""OpenAI's API. Start with chat.py."""
