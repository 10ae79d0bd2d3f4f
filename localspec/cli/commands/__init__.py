"""Each command has a module, and imports its work lazily so that --help stays instant."""
