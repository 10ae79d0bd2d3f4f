"""This package turns JSON schemas into grammars. Start with enforceable.py."""
