"""The offline bundle: pack.py makes it here, and steps.py runs it on a machine with a GPU."""
