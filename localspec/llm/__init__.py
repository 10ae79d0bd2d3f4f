"""This package loads a plan into llama.cpp, and answers requests with it. Start with llm.py."""
