"""This package loads a plan into llama.cpp and owns its calibration files. Start with pair.py."""
