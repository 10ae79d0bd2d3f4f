"""This package installs llama.cpp for this machine's GPU. Start with installer.py."""
