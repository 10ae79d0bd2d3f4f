"""The commands. Each imports its work lazily, so that --help stays instant."""
