"""This package mends what clients send until a template can show it. Start with adapter.py."""
