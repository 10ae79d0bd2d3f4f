"""This package wraps llama.cpp, and checks what would abort it. Start with context.py."""
